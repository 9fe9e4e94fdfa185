//! Fixes a new job's window, or loads an old job's checkpoint. No entry is delivered here.

use super::archive::{Archive, off_thread};
use super::checkpoint::{Identity, JobState};
use super::feeder::Feeder;
use super::gap_tracker::GapTracker;
use super::id::StoredId;
use super::naming::Naming;
use super::progress::Progress;
use super::reader::{Absent, Reader};
use super::stream_info::{ArchiveContents, StreamInfo};
use super::{Checkpoint, Opening, Replay, Sink, SinkError, StreamId};
use crate::verdict::{Cause, Error};

const MAX_JOB_NAME_BYTES: usize = 1024;

impl Replay {
    pub(super) async fn start(mut self, sink: &mut impl Sink) -> Result<Feeder, Error> {
        let keeps = sink.keeps_checkpoint();
        self.check(keeps)?;
        let identity = self.identity(sink.target());
        let job =
            self.job.clone().unwrap_or_else(|| format!("run-{:016x}", self.context.ids.next()));
        let stored = self.open_store(&job, &identity)?;
        if let Some(state) = stored
            .as_ref()
            .filter(|state| state.tracker.is_finished() && !self.catches_up && !keeps)
        {
            return Ok(Feeder::idle(Progress::new(self, job, state.clone(), true, keeps)));
        }
        let mut reader = self.reader();
        let info = match reader.info().await? {
            Err(absent) if stored.is_none() && self.archive.is_none() => {
                return Err(no_stream(absent));
            }
            Err(absent @ Absent::WrongType) if stored.is_none() => return Err(no_stream(absent)),
            info => info.ok(),
        };
        let head = info.as_ref().map_or(StreamId::MAX, StreamInfo::head);
        self.window.check_numbers(info.as_ref().map(|info| info.last_generated))?;
        let archive = match self.archive.clone() {
            Some(path) => off_thread(move || Archive::open(&path, head)).await?,
            None => None,
        };
        let contents = archive.as_ref().map(|archive| &archive.1);

        // Opening the sink takes the job from any process that is running it. So whatever shows that
        // this is another replay under the same name is checked first.
        let peeked = if self.job.is_some() { sink.peek(&job).await } else { Ok(None) };
        let peeked = self.accept(peeked.map_err(SinkError::at_start)?, &identity)?;
        if let Some(mut state) = peeked.filter(|_| stored.is_none()) {
            self.resume(&mut state, &mut reader, info.clone(), contents).await?;
            if state.tracker.is_at_replacement() && !self.allows_gaps {
                return Ok(Feeder::idle(Progress::new(self, job, state, true, keeps)));
            }
        }

        let mark = stored.as_ref().and_then(|state| state.mark.as_deref());
        let was_interrupted = stored.as_ref().is_some_and(|state| !state.is_closed);
        let opening =
            Opening { job: &job, is_resumable: self.job.is_some(), mark, was_interrupted };
        let kept = sink.open(&opening).await.map_err(SinkError::at_start)?;
        let kept = self.accept(kept, &identity)?;
        if keeps
            && kept.is_none()
            && stored.as_ref().is_some_and(|state| state.tracker.cursor > state.origin.0)
        {
            return Err(Error::invalid(
                "the target has lost this job's checkpoint, so going on could repeat entries; restore it, or forget the job to start over",
            ));
        }
        let reached = stored.as_ref().map(|state| state.tracker.cursor);
        let stream = info.as_ref().and_then(|info| Some((info.first.as_ref()?.id, info.newest?.0)));
        let (is_resumed, mut state) = match kept.or(stored) {
            Some(state) => (true, state),
            None => (false, self.freeze(identity, info.as_ref(), contents)),
        };
        if !is_resumed {
            self.look_again(&mut state.tracker, &mut reader, info, contents).await?;
        } else if !state.tracker.is_finished() || reached.is_none() || self.catches_up {
            self.resume(&mut state, &mut reader, info, contents).await?;
        }
        let starts_at_head = !is_resumed && self.window.after().is_none() && archive.is_none();
        let went_back_from = reached.filter(|&reached| reached > state.tracker.cursor);
        let mut progress = Progress::new(self, job, state, is_resumed, keeps);
        (progress.summary.stream, progress.summary.went_back_from) = (stream, went_back_from);
        Ok(Feeder::new(progress, reader, archive, starts_at_head))
    }

    /// Takes the job over in the store, unless the name belongs to another replay.
    fn open_store(&mut self, job: &str, identity: &Identity) -> Result<Option<JobState>, Error> {
        let Some(mut store) = self.store.take() else { return Ok(None) };
        self.accept(store.peek(job).map_err(SinkError::at_start)?, identity)?;
        let stored = store.open(job).map_err(SinkError::at_start)?;
        self.store = Some(store);
        self.accept(stored, identity)
    }

    async fn resume(
        &mut self,
        state: &mut JobState,
        reader: &mut Reader,
        info: Option<StreamInfo>,
        archive: Option<&ArchiveContents>,
    ) -> Result<(), Error> {
        if self.catches_up {
            self.extend(state, info.as_ref(), archive)?;
        }
        self.look_again(&mut state.tracker, reader, info, archive).await
    }

    /// Compares the stream with what the checkpoint remembers of it.
    async fn look_again(
        &mut self,
        tracker: &mut GapTracker,
        reader: &mut Reader,
        info: Option<StreamInfo>,
        archive: Option<&ArchiveContents>,
    ) -> Result<(), Error> {
        let anchor = tracker.anchor.as_ref().filter(|_| info.is_some()).map(|anchor| anchor.id);
        // XINFO is read after the probe, so that it reflects any trim or deletion that the probe saw.
        let (anchor_now, info) = match anchor {
            Some(id) => (Some(reader.probe(id).await?), reader.info().await?.ok()),
            None => (None, info),
        };
        if !tracker.is_finished() || self.catches_up {
            tracker.observe(info, anchor_now, archive);
        } else if anchor.is_some()
            && archive.is_none()
            && info.is_some_and(|info| tracker.is_replaced(&info, anchor_now))
        {
            return Err(Error::invalid(
                "the target has finished a job of this name from another stream; choose another name",
            ));
        }
        Ok(())
    }

    fn extend(
        &self,
        state: &mut JobState,
        info: Option<&StreamInfo>,
        archive: Option<&ArchiveContents>,
    ) -> Result<(), Error> {
        let last = self.window.last().map(StoredId);
        if self.filter.event_time.is_some() && state.last.is_some_and(|old| Some(old) != last) {
            return Err(Error::invalid(
                "a job that chooses by event time cannot catch up beyond its end, because it has already skipped later events; start a new job at that time",
            ));
        }
        state.last = last;
        let end = last.map_or(StreamId::MAX, |last| self.filter.widen_end(last.0));
        state.tracker.extend(end, info, archive);
        Ok(())
    }

    fn check(&self, keeps: bool) -> Result<(), Error> {
        self.window.check()?;
        let problem = match &self.job {
            Some(name) if name.is_empty() || name.len() > MAX_JOB_NAME_BYTES => {
                "a job's name must have 1 to 1,024 bytes"
            }
            Some(_) if !keeps && self.store.is_none() => {
                "a job needs a store, since this sink keeps no checkpoint"
            }
            _ if keeps && self.concurrency > 1 => {
                "an exactly-once sink commits a page at a time, and takes no concurrency"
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
        let state = checkpoint.map(|checkpoint| *checkpoint.0);
        state.as_ref().map_or(Ok(()), |state| state.identity.check(now, self.catches_up))?;
        Ok(state)
    }

    fn reader(&self) -> Reader {
        Reader {
            context: self.context.clone(),
            key: self.key.clone(),
            naming: Naming::only(&self.rule, &self.key),
            max_count: self.page_entries,
            max_bytes: self.page_bytes,
            count: 1,
            info_bytes: 0,
            has_acked_trim: None,
        }
    }

    fn freeze(
        &self,
        identity: Identity,
        info: Option<&StreamInfo>,
        archive: Option<&ArchiveContents>,
    ) -> JobState {
        let (after, last) = (self.window.after(), self.window.last());
        let head = info.map_or(StreamId::MAX, StreamInfo::head);
        let start = after.map(|after| self.filter.widen_start(after));
        let start = start.or(archive.map(|archive| archive.first.min(head).previous()));
        let mut tracker = GapTracker::new(start, after.unwrap_or_default(), info);
        // If the stream still has the archive's last id, comparing the two shows whether the archive is
        // of this stream.
        tracker.anchor = archive.map(|archive| archive.last.clone());
        let end = last.map_or(StreamId::MAX, |last| self.filter.widen_end(last));
        tracker.freeze(end, info, archive);
        archive.inspect(|archive| tracker.take_in_archive(archive, info));
        if info.is_none() {
            tracker.end_without_stream(end);
        }
        JobState::new(identity, [after, last], tracker)
    }
}

fn no_stream(absent: Absent) -> Error {
    match absent {
        Absent::Missing => {
            Error::invalid("there is no such key; check its spelling and the database number")
        }
        Absent::WrongType => {
            Error::new(Cause::Invalid, "the key is not a stream (WRONGTYPE)").with_code("WRONGTYPE")
        }
    }
}
