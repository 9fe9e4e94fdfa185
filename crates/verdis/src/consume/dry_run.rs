//! Counts what a drain would deliver, and changes nothing.

use super::group::Group;
use super::spans::Span;
use super::start::check_drain_of_new_group;
use super::{Consume, Incomplete, Summary};
use crate::replay::gap::GapSpan;
use crate::replay::{Gap, GroupPages, Sink, StreamId};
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
        let (groups, stop) = (self.groups(""), self.replay.stop.clone());
        let mut count = Count {
            summary: Summary::new(String::new(), &self.settings.keys),
            pages: GroupPages::new(self.replay.dead_letter(|_, _| Ok(())), String::new(), false),
            drains: self.settings.drains,
            sink,
        };
        for (index, group) in groups.iter().enumerate() {
            tokio::select! {
                counted = count.stream(index, group) => counted?,
                () = stop.clone() => return Err(Error::from(Cause::Cancelled).into()),
            }
        }
        let counted = count.pages.summary();
        let mut summary = count.summary;
        (summary.delivered, summary.duplicates) = (counted.delivered(), counted.duplicates());
        (summary.filtered, summary.failed) = (counted.filtered(), counted.failed());
        summary.failure = counted.first_failure().cloned();
        summary.absent_fields = counted.absent_fields().map(<[u8]>::to_vec).collect();
        Ok(summary)
    }
}

struct Count<S> {
    summary: Summary,
    pages: GroupPages,
    drains: bool,
    sink: S,
}

impl<S: Sink> Count<S> {
    async fn stream(&mut self, index: usize, group: &Group) -> Result<(), Error> {
        let found = group.look().await?;
        let groups = found.as_ref().map(|found| found.1.as_slice());
        let own = groups.into_iter().flatten().find(|own| own.name == group.name.as_bytes());
        if groups.is_none() || (own.is_none() && self.drains) {
            check_drain_of_new_group(groups)?;
        }
        let head = found.as_ref().map_or(StreamId::MIN, |found| found.0.head());
        let position = own.map(|own| own.position);
        if let Some(position) = position {
            self.pending(index, group, position, head).await?;
        }
        let through = found.map_or(StreamId::MIN, |found| found.0.last_generated);
        let (mut after, mut waiting) = (position.unwrap_or_default(), 0);
        while after < through {
            let entries = group.peek(&[Span { after, through }], PAGE).await?;
            after = entries.last().map_or(through, |last| last.id());
            waiting += entries.len() as u64;
            self.pages.preview(&entries, &self.sink)?;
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
            let place = |id: StreamId| Span { after: id.previous(), through: id };
            let spans = Vec::from_iter(pending.iter().map(|pending| place(pending.id)));
            let entries = group.peek(&spans, 1).await?;
            let is_gone = |span: &Span| {
                entries.binary_search_by_key(&span.through, |entry| entry.id()).is_err()
            };
            for run in spans.split(|span| !is_gone(span)) {
                if let Some((first, last)) = run.first().zip(run.last()) {
                    let span = GapSpan::new(first.after, last.through.next(), true);
                    // All that is gone before the stream's head is one gap.
                    match trimmed.as_mut().filter(|_| span.before <= head) {
                        Some(trimmed) => {
                            let wider = trimmed.joined(span);
                            self.summary.widen_gap(Gap(*trimmed, index), Gap(wider, index));
                            *trimmed = wider;
                        }
                        None => {
                            self.summary.add_gap(Gap(span, index));
                            trimmed = Some(span);
                        }
                    }
                }
            }
            self.summary.claimed += spans.len() as u64;
            self.pages.preview(&entries, &self.sink)?;
        }
        Ok(())
    }
}
