//! Pages whose entries come from a consumer group. They move no checkpoint, and carry a [`Turn`].

use std::sync::Arc;

use super::{Page, Status};
use crate::consume::turn::{Answer, Outcome, PageOrder, TallyUpdate, Turn};
use crate::replay::job_state::{JobState, Stretch};
use crate::replay::progress::Progress;
use crate::replay::{Entry, Opening, Replay, Sink, SinkError, Summary};
use crate::verdict::Error;

pub(crate) struct GroupPages(Progress);

impl GroupPages {
    /// An exactly-once sink keeps the keys of events under the name `job`.
    pub(crate) fn new(mut replay: Replay, job: String, is_exactly_once: bool) -> Self {
        replay.start_grace_at_stop();
        Self(Progress::new(replay, job, JobState::default(), false, is_exactly_once))
    }

    pub(crate) fn replay(&self) -> &Replay {
        &self.0.replay
    }

    /// See [`Summary::absent_fields`](crate::replay::Summary::absent_fields).
    pub(crate) fn absent_fields(&self) -> impl Iterator<Item = &[u8]> {
        self.0.summary.absent_fields()
    }

    pub(crate) fn summary(&self) -> &Summary {
        &self.0.summary
    }

    /// For a dry run: counts in the summary what would become of the entries, up to the limit.
    pub(crate) fn preview(&mut self, mut entries: &[Entry], sink: &impl Sink) -> Result<(), Error> {
        while !entries.is_empty() && self.0.summary.tried() < self.0.replay.limit {
            let room = usize::try_from(self.0.replay.limit - self.0.summary.tried());
            let page = Page::new(&mut self.0, Stretch::of(entries), room.unwrap_or(usize::MAX));
            let mut page = page.map_err(|error| error.to_error())?;
            crate::replay::dry_run::preview(&mut page, sink);
            entries = &entries[page.close().0.max(1)..];
        }
        self.0.forget_old_keys();
        Ok(())
    }

    pub(crate) async fn open(&mut self, sink: &mut impl Sink) -> Result<(), SinkError> {
        let job = &self.0.job;
        let opening =
            Opening { job, is_resumable: false, mark: None, was_interrupted: true, is_group: true };
        sink.open(&opening).await.map(drop)
    }

    /// Returns the outcomes of the first entries. Those that it calls delivered are durable.
    pub(crate) async fn hand_over(
        &mut self,
        entries: &[Entry],
        turn: Turn,
        sink: &mut impl Sink,
    ) -> (Vec<Outcome>, Answer, Result<(), SinkError>) {
        self.0.turn = Some(turn);
        let (statuses, delivered) = match Page::new(&mut self.0, Stretch::of(entries), usize::MAX) {
            Ok(mut page) => {
                let delivered = sink.deliver(&mut page).await;
                page.count_finished();
                (page.statuses, delivered)
            }
            Err(error) => (Vec::new(), Err(error)),
        };
        let answer = self.0.turn.take().map(|turn| turn.answer).unwrap_or_default();
        let flushed = sink.flush().map(drop);
        if flushed.is_err() {
            self.0.keys.clear();
        }
        self.0.forget_old_keys();
        // Where effects and tally commit together, nothing of a failed page counts.
        if flushed.is_err() || (delivered.is_err() && self.0.sink_keeps_checkpoint) {
            let answer = Answer { overlaps: answer.overlaps, ..Answer::default() };
            return (Vec::new(), answer, delivered.and(flushed));
        }
        let outcome = |status| match status {
            Status::Delivered => Outcome::Delivered,
            Status::Duplicate => Outcome::Duplicate,
            Status::Filtered => Outcome::Filtered,
            _ => Outcome::Untried,
        };
        let mut outcomes: Vec<_> = statuses.into_iter().map(outcome).collect();
        for (index, error) in &answer.failures {
            if let Some(outcome @ Outcome::Untried) = outcomes.get_mut(*index) {
                *outcome = Outcome::Failed(error.clone());
            }
        }
        (outcomes, answer, delivered)
    }
}

impl<'a> Page<'a> {
    /// If the page is a consumer group's, the name of the tally that stands in for the checkpoint.
    #[doc(hidden)]
    #[must_use]
    pub fn tally_name(&self) -> Option<&str> {
        Some(&self.progress.turn.as_ref()?.tally_name)
    }

    /// What to store with the effects of the entries reported so far, and of all before `index`.
    /// `stored` is the tally, read under a lock that lasts until the commit.
    ///
    /// # Errors
    /// The page must be rolled back, and the error returned.
    #[doc(hidden)]
    pub fn tally_before(
        &mut self,
        stored: Option<&str>,
        index: usize,
    ) -> Result<TallyUpdate, SinkError> {
        let is_finished = |&place: &usize| match self.statuses[place] {
            Status::Pending => place < index,
            status => matches!(status, Status::Delivered | Status::Duplicate | Status::Filtered),
        };
        let finished: Vec<_> = (0..self.statuses.len()).filter(is_finished).collect();
        let events =
            finished.iter().filter(|&&place| self.has_key_fields() && !self.is_filtered(place));
        let mut keys: Vec<_> =
            events.map(|&place| self.stretch.entries[place].idempotency_key()).collect();
        keys.sort_unstable();
        keys.dedup();
        let (turn, entries) = self.turn()?;
        let text = turn.add_to(stored, entries, &finished)?.to_string();
        let Turn { now_millis, forget_before_millis, .. } = *turn;
        Ok(TallyUpdate { text, keys, now_millis, forget_before_millis })
    }

    /// Its turn, and all its entries by index.
    pub(in crate::replay) fn turn(&mut self) -> Result<(&mut Turn, &'a [Entry]), SinkError> {
        let turn = self.progress.turn.as_mut();
        Ok((turn.ok_or_else(|| SinkError::new("the page is no group's"))?, self.stretch.entries))
    }

    /// If the page is that of a consumer with an order per key.
    pub(in crate::replay) fn order(&self) -> Option<&Arc<PageOrder>> {
        self.progress.turn.as_ref()?.order.as_ref()
    }

    pub(in crate::replay) fn is_filtered(&self, index: usize) -> bool {
        self.statuses.get(index) == Some(&Status::Filtered)
    }

    /// For sinks whose effects need no flush: has the first entries acknowledged while later ones run.
    pub(super) fn publish_finished(&mut self) {
        let Some(turn) = &mut self.progress.turn else { return };
        for (status, entry) in
            self.statuses.iter().zip(self.stretch.entries).skip(turn.answer.published)
        {
            match status {
                Status::Pending => break,
                Status::Delivered => turn.publish(entry.id()),
                _ => {}
            }
            turn.answer.published += 1;
        }
    }
}
