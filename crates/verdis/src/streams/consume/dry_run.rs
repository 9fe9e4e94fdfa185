//! Counts what a drain would deliver, and changes nothing.

use super::group::{Group, NO_SUCH_KEY};
use super::{Consume, Incomplete, Summary};
use crate::streams::entry::{Entry, GapSpan, StreamId};
use crate::streams::sink::tally::Span;
use crate::streams::sink::{Commit, Page, PageSlice, RunState, Sink};
use crate::verdict::{Cause, Error};

/// Nothing says how large the entries are, so a read is kept short.
const PAGE: usize = 256;

impl Consume {
    /// Counts what a [drain](Self::drain) would hand to `sink`. It claims and acknowledges nothing, and
    /// creates no group.
    ///
    /// In the summary, `claimed` are the pending entries, however young, and `waiting` those that the
    /// group has not delivered. `failed` are those that lack what a filter or [the sink](Sink::preview)
    /// needs. The target is not read, so entries that it has had count as delivered. The gaps are those
    /// among the pending entries.
    ///
    /// # Errors
    /// If it cannot start, cannot reach the server, or is stopped.
    pub async fn dry_run_for(self, mut sink: impl Sink) -> Result<Summary, Incomplete> {
        self.check(&mut sink)?;
        let (groups, stop) = (self.groups(""), self.options.stop.clone());
        let mut count = DryRun {
            summary: Summary::new(String::new(), &self.settings.keys),
            run: RunState::new(self.options, false),
            drains: self.settings.drains,
            sink,
        };
        for (index, group) in groups.iter().enumerate() {
            tokio::select! {
                counted = count.stream(index, group) => counted?,
                () = stop.clone() => return Err(Error::from(Cause::Cancelled).into()),
            }
        }
        let DryRun { mut summary, run, .. } = count;
        summary.failure.clone_from(&run.totals.first_failure);
        summary.totals = run.totals;
        Ok(summary)
    }
}

struct DryRun<S> {
    summary: Summary,
    run: RunState,
    drains: bool,
    sink: S,
}

impl<S: Sink> DryRun<S> {
    /// Counts what would become of the entries, up to the limit.
    fn preview(&mut self, mut entries: &[Entry]) -> Result<(), Error> {
        while !entries.is_empty() && self.run.totals.tried() < self.run.options.limit {
            let room = self.run.options.limit - self.run.totals.tried();
            let room = usize::try_from(room).unwrap_or(usize::MAX);
            let page = Page::new(&mut self.run, Commit::Nothing, PageSlice::of(entries), room);
            let mut page = page.map_err(|error| error.to_error())?;
            page.preview(&self.sink);
            entries = &entries[page.close().0.max(1)..];
        }
        self.run.forget_old_keys();
        Ok(())
    }

    async fn stream(&mut self, index: usize, group: &Group) -> Result<(), Error> {
        let (stream, position) = group.find(self.drains).await?;
        let stream = stream.ok_or_else(|| Error::invalid(NO_SUCH_KEY))?;
        let (head, through) = (stream.head(), stream.last_generated);
        if let Some(position) = position {
            self.pending(index, group, position, head).await?;
        }
        let (mut after, mut waiting) = (position.unwrap_or_default(), 0);
        while after < through {
            let entries = group.peek(&[Span { after, through }], PAGE).await?;
            after = entries.last().map_or(through, |last| last.id());
            waiting += entries.len() as u64;
            self.preview(&entries)?;
        }
        *self.summary.waiting.get_or_insert(0) += waiting;
        Ok(())
    }

    /// In a group that was set back, pending entries after `through` are among the waiting ones.
    async fn pending(
        &mut self,
        index: usize,
        group: &Group,
        through: StreamId,
        head: StreamId,
    ) -> Result<(), Error> {
        let mut after = StreamId::MIN;
        let mut trimmed: Option<GapSpan> = None;
        while after < through {
            let pending = group.pending(Span { after, through }, PAGE).await?;
            let Some(last) = pending.last() else { break };
            after = last.id;
            let spans = Vec::from_iter(pending.iter().map(|pending| Span::of_entry(pending.id)));
            let entries = group.peek(&spans, 1).await?;
            let is_gone = |span: &Span| {
                entries.binary_search_by_key(&span.through, |entry| entry.id()).is_err()
            };
            for run in spans.split(|span| !is_gone(span)) {
                if let Some((first, last)) = run.first().zip(run.last()) {
                    let span = GapSpan::new(first.after, last.through.next(), true);
                    // All that is gone before the stream's head is one gap.
                    let earlier = trimmed.filter(|_| span.before <= head);
                    let whole = earlier.map_or(span, |earlier| earlier.joined(span));
                    self.summary.note_gap(index, whole, earlier);
                    trimmed = Some(whole);
                }
            }
            self.summary.claimed += spans.len() as u64;
            self.preview(&entries)?;
        }
        Ok(())
    }
}
