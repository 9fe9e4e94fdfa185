//! The flag that names the state file.

use std::path::PathBuf;

use verdis_jobs::{Error, state};

#[derive(clap::Args, Clone)]
pub(crate) struct StateArgs {
    /// The local file that stores job progress [default: verdis/state.db in the platform's state
    /// folder]
    #[arg(long, value_name = "FILE", env = "VERDIS_STATE")]
    state: Option<PathBuf>,
}

impl StateArgs {
    pub(crate) fn path(&self) -> Result<PathBuf, Error> {
        self.state.clone().map_or_else(state::default_path, Ok)
    }
}
