//! Fixes a new job's window, or loads an old job's checkpoint. No entry is delivered here.

use super::Replay;
use super::builder::except_stream;
use super::file::EntryFile;
use super::read_ahead::{ReadAhead, StreamPages};
use super::running::RunningReplay;
use super::selection::Selection;
use super::survey::Survey;
use crate::streams::entry::{Filter, SinkError, StoredId, StreamId};
use crate::streams::sink::tally::SourceServer;
use crate::streams::sink::{
    Checkpoint, GapTracker, Identity, JobProgress, JobState, Opening, Sink, StopSignal,
};
use crate::template::parts::OWN_STREAM;
use crate::verdict::Error;

const MAX_JOB_NAME_BYTES: usize = 1024;

pub(super) const CHECKPOINT_LOST: &str = "the target has lost this job's checkpoint, so going on could repeat entries; restore it, or forget the job to start over";

/// What a replay reads.
pub(super) enum Origin {
    Streams(Survey),
    File(EntryFile),
}

impl Replay {
    pub(super) async fn start(
        mut self,
        sink: &mut impl Sink,
        end_of_grace: StopSignal,
    ) -> Result<RunningReplay, Error> {
        let keeps = sink.keeps_checkpoint();
        self.check(keeps)?;
        let source = SourceServer(&self.options.context);
        for key in sink.tallies().map(|sink| sink.copies_to(source)).unwrap_or_default() {
            if self.follows && (self.selection.lists(&key) || key == OWN_STREAM) {
                return Err(Error::invalid(
                    "the target is a stream that is followed, so its copies would be copied without end",
                ));
            }
            self = except_stream(self, key);
        }
        let identity = self.identity(sink.target());
        let random = || format!("run-{:016x}", self.options.context.ids.next());
        let job = self.job.clone().unwrap_or_else(random);
        let stored = self.open_store(&job, &identity)?;
        let running = |replay, state, is_resumed| {
            let job = JobProgress::new(job.clone(), state, is_resumed);
            RunningReplay::new(replay, job, keeps, end_of_grace)
        };
        let may_grow = self.moves_its_end() || self.file.is_some();
        if let Some(state) =
            stored.as_ref().filter(|state| state.is_finished() && !may_grow && !keeps)
        {
            return Ok(running(self, state.clone(), true));
        }
        let mut origin = self.open_origin(stored.is_none()).await?;
        let last = self.window.last();

        // Opening the sink takes the job from any process that is running it. So whatever shows that
        // this is another replay under the same name is checked first.
        let peeked = if self.job.is_some() { sink.peek(&job).await } else { Ok(None) };
        let peeked = self.accept(peeked.map_err(SinkError::at_start)?, &identity)?;
        if let Some(mut state) = peeked.filter(|_| stored.is_none()) {
            origin.resume(&mut state, last).await?;
            if state.trackers().any(GapTracker::is_at_replacement) && !self.options.allows_gaps {
                return Ok(running(self, state, true));
            }
        }

        let mark = stored.as_ref().and_then(|state| state.mark.as_deref());
        let was_interrupted = stored.as_ref().is_some_and(|state| !state.is_closed);
        let (is_resumable, is_read_once) = (self.job.is_some(), false);
        let known = stored.as_ref();
        let opening =
            Opening { job: &job, is_resumable, mark, was_interrupted, is_read_once, known };
        let kept = sink.open(&opening).await.map_err(SinkError::at_start)?;
        let kept = self.accept(kept, &identity)?;
        if keeps && kept.is_none() && stored.as_ref().is_some_and(JobState::may_have_effects) {
            return Err(Error::invalid(CHECKPOINT_LOST));
        }
        let both = stored.as_ref().zip(kept.as_ref());
        let went_back = both.filter(|(stored, kept)| stored.is_ahead_of(kept));
        let went_back_from = went_back.map(|(stored, _)| stored.position());
        let (is_resumed, has_copy) = (kept.is_some() || stored.is_some(), stored.is_some());
        let [after, end] = [self.window.after(), last].map(|bound| bound.map(StoredId));
        let new = || JobState { identity, after, last: end, ..JobState::default() };
        let mut state = kept.or(stored).unwrap_or_else(new);
        if !is_resumed && let Origin::Streams(survey) = &origin {
            survey.freeze(&mut state).await?;
        } else if !state.is_finished() || !has_copy || may_grow {
            origin.resume(&mut state, last).await?;
        }
        let mut running = running(self, state, is_resumed);
        running.reporter.summary.details.went_back_from = went_back_from;
        origin.describe(&mut running);
        running.origin = Some(origin);
        Ok(running)
    }

    async fn open_origin(&mut self, is_new: bool) -> Result<Origin, Error> {
        if let Some(path) = &self.file {
            let file = EntryFile::check(self, path).await?;
            self.window.check_numbers(file.ids.map(|ids| ids.1))?;
            return Ok(Origin::File(file));
        }
        let survey = Survey::of(self).await?;
        // A dead letter is written at least once, so its stream can hold an entry twice.
        if self.options.rule.fields.is_empty() && survey.has_only_dead_letters() {
            self.options.rule.fields.push(crate::streams::entry::dead_letter::KEY.into());
        }
        if is_new {
            survey.check_keys()?;
        }
        self.window.check_numbers(survey.infos().map(|info| info.last_generated).max())?;
        Ok(Origin::Streams(survey))
    }

    /// Takes the job over in the store, unless the name belongs to another replay.
    fn open_store(&mut self, job: &str, identity: &Identity) -> Result<Option<JobState>, Error> {
        let Some(mut store) = self.store.take() else { return Ok(None) };
        self.accept(store.peek(job).map_err(SinkError::at_start)?, identity)?;
        let stored = store.open(job).map_err(SinkError::at_start)?;
        self.store = Some(store);
        self.accept(stored, identity)
    }

    fn check(&self, keeps: bool) -> Result<(), Error> {
        self.window.check()?;
        let reads_a_file = self.file.is_some();
        let problem = match &self.job {
            Some(name) if name.is_empty() || name.len() > MAX_JOB_NAME_BYTES => {
                "a job's name must have 1 to 1,024 bytes"
            }
            Some(_) if !keeps && self.store.is_none() => {
                "a job needs a store, since this sink keeps no checkpoint"
            }
            _ if keeps && self.options.concurrency > 1 => {
                "an exactly-once sink commits a page at a time, and takes no concurrency"
            }
            _ if reads_a_file && (self.follows || self.archive.is_some()) => {
                "a replay of a file reads nothing else, so it neither follows nor takes an archive"
            }
            _ if reads_a_file && self.selection.is_pattern() => {
                "a replay of a file takes keys, and no pattern"
            }
            _ if !reads_a_file
                && matches!(&self.selection, Selection::Listed(keys) if keys.is_empty()) =>
            {
                "no stream was named"
            }
            _ => return Ok(()),
        };
        Err(Error::invalid(problem))
    }

    fn accept(
        &self,
        checkpoint: Option<Checkpoint>,
        now: &Identity,
    ) -> Result<Option<JobState>, Error> {
        checkpoint.map(|found| found.accept(now, self.moves_its_end())).transpose()
    }
}

impl Origin {
    async fn resume(&mut self, state: &mut JobState, last: Option<StreamId>) -> Result<(), Error> {
        match self {
            Self::Streams(survey) => survey.resume(state, last).await,
            Self::File(file) => file.resume(state).await,
        }
    }

    fn describe(&self, running: &mut RunningReplay) {
        let details = &mut running.reporter.summary.details;
        match self {
            Self::Streams(survey) => {
                survey.left_out.iter().for_each(|key| running.run.totals.note_left_out(key));
                let first = survey.infos().filter_map(|info| Some(info.first.as_ref()?.id)).min();
                let last = survey.infos().filter_map(|info| Some(info.newest?.0)).max();
                details.stream_ids = first.zip(last);
                details.missing_streams = survey.missing_keys();
            }
            Self::File(file) => {
                details.stream_ids = file.ids;
                details.lacks_stream = file.lacks_stream;
            }
        }
    }

    /// Reads up to the end that `state` has, and no further.
    pub(super) fn read_again(&self, state: &JobState, filter: &Filter) -> ReadAhead {
        let origin = match self {
            Self::Streams(survey) => Self::Streams(survey.without_following()),
            Self::File(file) => Self::File(file.cut_to(state.file.unwrap_or_default().len)),
        };
        origin.read(state, filter, false)
    }

    /// Starts reading at the job's position. `is_first` is true for a new job's first pages.
    pub(super) fn read(&self, state: &JobState, filter: &Filter, is_first: bool) -> ReadAhead {
        match self {
            Self::Streams(survey) => {
                let starts_at_head = is_first && state.after.is_none();
                ReadAhead::start(StreamPages::new(survey.clone(), state, starts_at_head))
            }
            Self::File(file) => {
                let after = state.after.map(|after| filter.widen_start(after.0));
                let last = state.last.map(|last| filter.widen_end(last.0));
                let window = (after.unwrap_or_default(), last.unwrap_or(StreamId::MAX));
                ReadAhead::start(file.clone().pages(state.file.unwrap_or_default(), window))
            }
        }
    }
}
