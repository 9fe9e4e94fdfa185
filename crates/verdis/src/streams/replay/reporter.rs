//! Keeps a replay's summary current, and shows it to the caller. No I/O.

use std::time::Duration;

use super::Summary;
use crate::streams::entry::{Gap, GapSpan, StreamId};
use crate::streams::sink::{GapTracker, JobProgress, ProgressObserver, RunState};

/// A follower of busy streams is never quite at their end.
const CLOSE_BEHIND: Duration = Duration::from_secs(1);

pub(super) struct Reporter {
    pub(super) summary: Summary,
    pub(super) on_progress: Box<dyn FnMut(&Summary) + Send>,
    /// The key in a replay of one stream, whose checkpoint does not name it.
    pub(super) only_key: Option<Vec<u8>>,
    /// The checkpoint could not be stored at the end, so the job is not finished whatever it says.
    pub(super) is_unsaved: bool,
    /// A follower's window has reached its end.
    pub(super) has_followed_to_the_end: bool,
}

impl Reporter {
    /// Adds a gap of the stream with this index to the summary.
    pub(super) fn note_gap(&mut self, index: usize, span: GapSpan) {
        let gaps = &mut self.summary.gaps;
        let own =
            gaps.partition_point(|gap| gap.1 < index)..gaps.partition_point(|gap| gap.1 <= index);
        let mut spans: Vec<_> = gaps[own.clone()].iter().map(|gap| gap.0).collect();
        span.add_to(&mut spans);
        gaps.splice(own, spans.into_iter().map(|span| Gap(span, index)));
        self.summary.gap_count += 1;
    }

    /// Whether the window is finished, and will not grow.
    pub(super) fn is_at_the_end(&self, job: &JobProgress) -> bool {
        job.state.is_finished() && (!job.follows || self.has_followed_to_the_end)
    }
}

impl ProgressObserver for Reporter {
    fn report(&mut self, run: &RunState, job: &JobProgress) {
        let is_finished = self.is_at_the_end(job) && !self.is_unsaved;
        let (summary, state) = (&mut self.summary, &job.state);
        summary.totals.clone_from(&run.totals);
        summary.details.is_stuck_on_an_entry = job.is_stuck_on_an_entry;
        summary.details.is_outage_suspected = job.is_outage_suspected;
        summary.details.first_failure.clone_from(&run.totals.first_failure);
        summary.details.left_out.clone_from(&run.totals.left_out);
        if summary.keys.len() != state.streams.len() {
            let keys = state.streams.iter().map(|stream| stream.key.as_deref());
            let keys = keys.map(|key| key.or(self.only_key.as_deref()).unwrap_or_default());
            summary.keys = keys.map(<[u8]>::to_vec).collect();
        }
        summary.details.window_start = state.after.map(|after| after.0.next());
        summary.details.window_end = state.last.map(|last| last.0);
        summary.origin =
            state.streams.iter().map(|stream| stream.origin.0).min().unwrap_or_default();
        let through = state.trackers().map(|tracker| tracker.through).max();
        summary.through =
            through.or(summary.details.stream_ids.map(|ids| ids.1)).unwrap_or_default();
        summary.position = state.position();
        summary.job_total = state.total;
        summary.waiting = match state.file {
            Some(file) => Some(file.len.saturating_sub(file.passed)),
            None => state.trackers().map(GapTracker::waiting).sum(),
        };
        summary.first_waiting = state.trackers().filter_map(GapTracker::first_waiting).min();
        summary.details.has_caught_up |=
            summary.lag() < CLOSE_BEHIND && summary.first_waiting.is_none_or(StreamId::is_a_time);
        summary.is_finished = is_finished;
        summary.applied_ahead = state.ahead;
        summary.is_unprovable = state.trackers().any(|tracker| tracker.is_unprovable);
        (self.on_progress)(summary);
    }
}
