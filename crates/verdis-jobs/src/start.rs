//! Where every run starts: the check of the whole file.

use std::cell::{Cell, RefCell};

use verdis::Client;

use crate::Result;
use crate::file::{CheckedFile, Options, Run};
use crate::input::Source;
use crate::job::denial_of_scripts;
use crate::journal::{RunSpec, stored_spec};
use crate::time::now_millis;

impl Run {
    /// Reads the whole file, and finds its bad lines. It asks the server only whether it denies scripts
    /// to a job that may do without, and whether an earlier release began a table that has bad lines. It
    /// can do without the answers unless the run `will_send`.
    pub async fn check(
        source: Source,
        client: Client,
        mut options: Options,
        will_send: bool,
    ) -> Result<Self> {
        let stored = options.job.as_ref().and_then(stored_spec);
        if let Some(spec) = &stored {
            // A job that began without scripts finishes without them.
            options.once = spec.once.is_some();
        } else if options.job.is_some() {
            options.once =
                !options.allows_at_most_once || denial_of_scripts(&client).await.is_none();
        }
        let mut run = Self {
            source,
            client,
            options,
            file: CheckedFile::default(),
            started: now_millis(),
            ignored: Vec::new(),
            sends_exit: stored.as_ref().is_some_and(RunSpec::sends_exit),
            remembered_until: Cell::default(),
            has_renewed: Cell::default(),
            failed_ids: RefCell::default(),
        };
        if run.options.table.is_none() {
            run.source.check_kind()?;
            run.source.check_line_lengths()?;
            run.ignored.extend(run.source.login().map(|login| login.line));
        }
        let checked = run.check_file();
        run.follow_earlier_rules(stored, checked, will_send).await?;
        Ok(run)
    }
}
