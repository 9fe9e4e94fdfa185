//! Makes the command that copies an entry to a stream.

use std::sync::Arc;

use super::{Build, Commands};
use crate::batch::Batch;
use crate::context::Context;
use crate::streams::entry::Entry;
use crate::template::CommandTemplate;
use crate::template::parts::TemplateParts;

impl Commands {
    pub(crate) fn to_stream(context: Arc<Context>, key: &[u8]) -> Self {
        Self { is_copy: true, ..Self::new(context, key, copy(key.to_vec(), false)) }
    }

    /// Has a [`stream_sink`](crate::Client::stream_sink) give each entry the id that it had. The replay
    /// stops at an id that is not above every id that the target stream has had. Other sinks refuse to
    /// start with it.
    #[must_use]
    pub fn keep_ids(mut self, keep: bool) -> Self {
        self.keeps_ids = keep;
        if self.is_copy {
            self.build = copy(self.home.clone(), keep);
            self.target = [&self.home[..], if keep { b"\0with ids" } else { b"" }].concat();
        }
        self
    }

    /// The streams that it is known to append to, as in [`CommandTemplate::appends_to`].
    pub(super) fn streams_written(&self) -> Vec<Vec<u8>> {
        let templates = self.templates.as_deref().unwrap_or_default();
        let keys = templates.iter().filter_map(CommandTemplate::appends_to);
        keys.chain(self.is_copy.then_some(&self.home[..])).map(<[u8]>::to_vec).collect()
    }
}

fn copy(key: Vec<u8>, keeps_ids: bool) -> Build {
    Box::new(move |entry: &Entry, batch: &mut Batch| {
        let id = keeps_ids.then(|| entry.id().to_string());
        let head = [b"XADD", key.as_slice(), id.as_deref().unwrap_or("*").as_bytes()];
        batch.push_arguments(head.into_iter().chain(entry.strings()).collect::<Vec<_>>());
        Ok(())
    })
}
