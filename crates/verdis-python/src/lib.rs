//! `verdis._core`: what the Python package cannot do itself. `python/verdis/_core.pyi` lists it.
//!
//! | File | Does |
//! |---|---|
//! | `codec` | packs arguments and parses replies |
//! | `conversation` | one connection's session, while Python keeps the socket |
//! | `master_watch` | which master the Sentinels name |
//! | `report` | verdicts and outcomes as plain data |
//! | `task` | work on the background thread, and how Python waits for it |
//! | `engine`, `transaction`, `replay`, `consume`, `drill` | the Rust client's features, as tasks |
//! | `delivery` | what replays and consumers share |
//! | `database` | the SQL for a checkpoint or tally in the caller's database |

mod codec;
mod consume;
mod conversation;
mod database;
mod delivery;
mod drill;
mod engine;
mod master_watch;
mod pops;
mod replay;
mod report;
mod task;
mod transaction;

use std::time::Duration;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

fn invalid(error: impl std::fmt::Display) -> PyErr {
    PyValueError::new_err(error.to_string())
}

fn seconds(seconds: f64) -> PyResult<Duration> {
    Duration::try_from_secs_f64(seconds)
        .map_err(|_| invalid("a duration must be finite and not negative"))
}

/// A setting from a Python object's attribute.
macro_rules! setting {
    ($source:expr, $name:literal as $kind:ty) => {
        $source.getattr($name)?.extract::<$kind>()?
    };
}
pub(crate) use setting;

#[pyfunction]
fn learn_script(source: &[u8]) {
    verdis::internal::learn_script(source);
}

#[pyfunction]
fn run_command_line(py: Python<'_>, arguments: Vec<std::ffi::OsString>) -> u8 {
    py.detach(|| verdis_cli::main(arguments))
}

// The GIL keeps a fork from happening while one of this module's locks is held.
#[pymodule(gil_used = true)]
fn _core(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("VERSION", env!("CARGO_PKG_VERSION"))?;
    database::add_to(module)?;
    module.add_class::<codec::Codec>()?;
    module.add_class::<delivery::Entry>()?;
    module.add_class::<delivery::Stop>()?;
    module.add_class::<drill::Drill>()?;
    module.add_class::<engine::Engine>()?;
    module.add_class::<master_watch::MasterWatch>()?;
    module.add_class::<pops::PutBacks>()?;
    module.add_class::<pops::Watchers>()?;
    module.add_class::<conversation::Rules>()?;
    module.add_class::<conversation::Conversation>()?;
    module.add_class::<task::Task>()?;
    module.add_function(wrap_pyfunction!(learn_script, module)?)?;
    module.add_function(wrap_pyfunction!(run_command_line, module)?)?;
    module.add_function(wrap_pyfunction!(delivery::is_outage_code, module)?)?;
    module.add_function(wrap_pyfunction!(conversation::stats, module)?)?;
    module.add_function(wrap_pyfunction!(engine::take_backlog, module)?)?;
    module.add_function(wrap_pyfunction!(conversation::note_failure, module)?)?;
    module.add_function(wrap_pyfunction!(conversation::is_foreign, module)?)?;
    module.add_function(wrap_pyfunction!(conversation::not_run, module)?)
}
