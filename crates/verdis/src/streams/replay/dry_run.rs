//! Counts what a replay would deliver, and changes nothing.

use std::collections::HashSet;
use std::sync::Arc;

use super::{Incomplete, Replay, Summary};
use crate::streams::entry::SinkError;
use crate::streams::sink::{Checkpoint, Opening, Page, Sink, Store};

impl Replay {
    /// Counts what [`run`](Self::run) would deliver, past any gap. It stores nothing and takes no job
    /// over. A job is counted from the checkpoint in its [`store`](Self::store).
    ///
    /// ```no_run
    /// # async fn example(client: verdis::Client) -> Result<(), Box<dyn std::error::Error>> {
    /// let counted = client.replay("verdis-demo:orders", ..).field_equals("type", "refund").dry_run().await?;
    /// println!("{} refunds, {} gaps", counted.delivered(), counted.gaps().len());
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// If it cannot start, or cannot reach the server.
    pub async fn dry_run(self) -> Result<Summary, Incomplete> {
        self.dry_run_for(super::sink::JsonLines::new(std::io::sink())).await
    }

    /// [`dry_run`](Self::dry_run) for a sink that keeps the job's checkpoint and the keys seen, or
    /// that [needs values](Sink::preview) of each entry. The sink is only read.
    ///
    /// # Errors
    /// As [`dry_run`](Self::dry_run), and if the sink cannot be read.
    pub async fn dry_run_for(mut self, sink: impl Sink) -> Result<Summary, Incomplete> {
        let job = self.job.take();
        let store = self.store.take_if(|_| job.is_some());
        // The keys that this run sees would otherwise pile up in memory.
        #[cfg(feature = "sqlite")]
        if self.store.is_none() && job.is_some() && !self.options.rule.fields.is_empty() {
            self = self.store(super::SqliteStore::temporary()?);
        }
        self.options.rate = None;
        self.catches_up = self.moves_its_end();
        self.follows = false;
        self.is_dry_run = true;
        self.allow_gap(true).dead_letter(|_, _| Ok(())).run(DryRunSink { job, store, sink }).await
    }
}

/// Stands in for the real sink and store, and only reads them.
struct DryRunSink<S> {
    job: Option<String>,
    store: Option<Box<dyn Store>>,
    sink: S,
}

impl<S: Sink> Sink for DryRunSink<S> {
    async fn open(&mut self, _: &Opening<'_>) -> Result<Option<Checkpoint>, SinkError> {
        let Some(job) = &self.job else { return Ok(None) };
        let stored = self.store.as_mut().map_or(Ok(None), |store| store.peek(job))?;
        let mut checkpoint = self.sink.peek(job).await?.or(stored);
        match &mut checkpoint {
            Some(Checkpoint(state)) => {
                // The real sink need not be named, and gaps that were passed will not stop a run.
                state.identity.target.clear();
                state.streams.iter_mut().for_each(|stream| Arc::make_mut(stream).gaps.clear());
            }
            None => self.job = None,
        }
        Ok(checkpoint)
    }

    async fn deliver(&mut self, page: &mut Page<'_>) -> Result<(), SinkError> {
        if let Some(job) = self.job.as_ref().filter(|_| page.has_key_fields()) {
            let keys: Vec<_> = page.entries().map(|(_, entry)| entry.idempotency_key()).collect();
            let kept: HashSet<_> = self.sink.peek_keys(job, &keys).await?.into_iter().collect();
            for ((index, _), key) in page.entries().zip(&keys) {
                let stored = self.store.as_mut().map(|store| store.has_seen(job, key));
                if stored.transpose()? == Some(true) || kept.contains(key) {
                    page.duplicate(index);
                }
            }
        }
        page.preview(&self.sink);
        Ok(())
    }
}
