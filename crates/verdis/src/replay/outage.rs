//! How a follower rides out an outage: it waits, settles its position, and reads on from there.

use std::time::Duration;

use super::feeder::Feeder;
use super::start::CHECKPOINT_LOST;
use super::{Opening, Sink};
use crate::connection::Retry;
use crate::verdict::{Cause, Error, Verdict};

const PAUSES: Retry = Retry::new().backoff(Duration::from_millis(100), Duration::from_secs(5));

impl Feeder {
    /// Returns true when it is time to try again, and false if the replay was stopped first.
    pub(super) async fn ride_out(
        &mut self,
        mut error: Error,
        sink: &mut impl Sink,
    ) -> Result<bool, Error> {
        let doubt = Some(error.clone()).filter(|error| error.verdict() == Some(Verdict::Unknown));
        let (stop, keeps) =
            (self.progress.replay.stop.clone(), self.progress.sink_keeps_checkpoint);
        self.sink_is_broken = keeps;
        self.save(sink)?;
        loop {
            let summary = &mut self.progress.summary;
            summary.outages += u64::from(summary.outage.replace(error).is_none());
            summary.is_outage_suspected = false;
            self.progress.is_outage = false;
            self.progress.report_progress();
            self.failed_attempts = self.failed_attempts.saturating_add(1);
            let pause = PAUSES.pause_after(self.failed_attempts);
            let attempt = async {
                tokio::time::sleep(pause).await;
                if keeps { self.reopen(sink).await } else { Ok(()) }
            };
            let reopened = tokio::select! {
                biased;
                () = stop.clone() => None,
                reopened = attempt => Some(reopened),
            };
            self.sink_is_broken = keeps && !matches!(reopened, Some(Ok(())));
            match reopened {
                Some(Ok(())) => return Ok(true),
                Some(Err(again)) if self.progress.is_outage => error = again,
                Some(Err(lasting)) => return Err(lasting),
                None => return doubt.map_or(Ok(false), Err),
            }
        }
    }

    /// Only the target knows whether the last page was committed, or whether it has lost earlier ones.
    async fn reopen(&mut self, sink: &mut impl Sink) -> Result<(), Error> {
        let progress = &mut self.progress;
        let opening = Opening {
            is_group: false,
            job: &progress.job,
            is_resumable: progress.replay.job.is_some(),
            mark: progress.state.mark.as_deref(),
            was_interrupted: true,
        };
        let kept = sink.open(&opening).await.map_err(|error| progress.note_failure(&error))?;
        let kept = progress.replay.accept(kept, &progress.state.identity);
        match kept.map_err(|error| error.with_cause(Cause::Sink))? {
            Some(mut kept) => {
                if kept.total < progress.state.total && progress.state.is_ahead_of(&kept) {
                    progress.summary.went_back_from = Some(progress.state.position());
                }
                (kept.last, kept.is_closed) = (progress.state.last, false);
                progress.state = kept;
            }
            None if progress.state.has_moved() => {
                return Err(Error::new(Cause::Sink, CHECKPOINT_LOST));
            }
            None => {}
        }
        self.sink_is_broken = false;
        self.commit(sink).await
    }
}
