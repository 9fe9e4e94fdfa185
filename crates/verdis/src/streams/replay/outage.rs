//! How a follower waits out an outage: it waits, settles its position, and reads on from there.

use super::running::RunningReplay;
use super::start::CHECKPOINT_LOST;
use crate::streams::sink::commands::answers::is_slot_behind;
use crate::streams::sink::outage::FOLLOWER_PAUSES;
use crate::streams::sink::{Opening, Sink};
use crate::verdict::{Cause, Error, Verdict};

impl RunningReplay {
    /// Returns true when it is time to try again, and false if the replay was stopped first.
    pub(super) async fn wait_out(
        &mut self,
        mut error: Error,
        sink: &mut impl Sink,
    ) -> Result<bool, Error> {
        let doubt = Some(error.clone()).filter(|error| error.verdict() == Some(Verdict::Unknown));
        let stop = self.run.options.stop.clone();
        let keeps = self.run.is_exactly_once;
        self.sink_is_broken = keeps;
        self.save(sink)?;
        loop {
            self.reporter.summary.outages.note(error);
            self.job.is_outage_suspected = false;
            self.job.is_outage = false;
            self.report_progress();
            let next_try = self.reporter.summary.outages.next_try(FOLLOWER_PAUSES);
            let attempt = async {
                tokio::time::sleep_until(next_try.into()).await;
                if !keeps {
                    return Ok(());
                }
                self.reopen(sink).await?;
                self.sink_is_broken = false;
                self.commit(sink).await
            };
            let reopened = tokio::select! {
                biased;
                () = stop.clone() => None,
                reopened = attempt => Some(reopened),
            };
            self.sink_is_broken = keeps && !matches!(reopened, Some(Ok(())));
            match reopened {
                Some(Ok(())) => return Ok(true),
                Some(Err(again)) if self.job.is_outage && !is_slot_behind(&again) => error = again,
                Some(Err(lasting)) => return Err(lasting),
                None => return doubt.map_or(Ok(false), Err),
            }
        }
    }

    /// Only the target knows whether the last page was committed, or whether it has lost earlier ones.
    pub(super) async fn reopen(&mut self, sink: &mut impl Sink) -> Result<(), Error> {
        let job = &mut self.job;
        let opening = Opening {
            job: &job.name,
            is_resumable: self.is_resumable,
            is_read_once: false,
            mark: job.state.mark.as_deref(),
            was_interrupted: true,
            known: Some(&job.state),
        };
        let kept = sink.open(&opening).await;
        let kept = kept.map_err(|error| job.note_failure(&error))?;
        let kept =
            kept.map(|kept| kept.accept(&job.state.identity, self.moves_its_end)).transpose();
        match kept.map_err(|error| error.with_cause(Cause::Sink))? {
            Some(mut kept) => {
                if kept.total < job.state.total && job.state.is_ahead_of(&kept) {
                    self.reporter.summary.details.went_back_from = Some(job.state.position());
                    self.losses.take_back(kept.total, &mut self.run.totals);
                }
                kept.last = job.state.last;
                kept.is_closed = false;
                job.state = kept;
            }
            None if job.may_have_effects() => {
                return Err(Error::new(Cause::Sink, CHECKPOINT_LOST));
            }
            None => {}
        }
        Ok(())
    }
}
