//! Looks at a replay's streams, and fixes or checks each one's part of the window.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt};

use super::Replay;
use super::archive::{Archive, off_thread};
use super::reader::{Absent, Reader, ReaderSettings};
use super::selection::{Selection, check_count};
use crate::streams::entry::{StoredId, StreamId, StreamInfo, shown};
use crate::streams::sink::{GapTracker, JobState, StreamState};
use crate::verdict::{Cause, Error};

/// How many streams are asked at a time.
pub(super) const AT_ONCE: usize = 32;
/// Each stream reads the whole archive for its own lines.
const MAX_STREAMS_WITH_ARCHIVE: usize = 64;

/// The streams as they were when they were first looked at.
#[derive(Clone)]
pub(super) struct Survey {
    pub(super) source: Arc<ReaderSettings>,
    pub(super) selection: Selection,
    archive: Option<PathBuf>,
    catches_up: bool,
    follows: bool,
    looks: BTreeMap<Vec<u8>, Look>,
    /// The dead-letter streams that match the pattern.
    pub(super) left_out: Vec<Vec<u8>>,
}

#[derive(Clone)]
struct Look {
    reader: Reader,
    info: Result<StreamInfo, Absent>,
}

impl Survey {
    /// Looks at the streams that the replay selects now.
    pub(super) fn of(replay: &Replay) -> impl Future<Output = Result<Self, Error>> + use<> {
        let mut survey = Self {
            source: ReaderSettings::new(replay.options.clone()),
            selection: replay.selection.clone(),
            archive: replay.archive.clone(),
            catches_up: replay.moves_its_end(),
            follows: replay.follows,
            looks: BTreeMap::new(),
            left_out: Vec::new(),
        };
        async move {
            // A follower has a check of its own, and waits where this one fails.
            if !survey.follows {
                survey.source.options.context.topology.leave_demoted_source().await?;
            }
            let keys = survey.selection.keys(&survey.source.options.context).await?;
            survey.look_at(keys).await?;
            survey.leave_out_dead_letters();
            Ok(survey)
        }
    }

    /// Their entries are those of other streams, which the pattern may match too.
    fn leave_out_dead_letters(&mut self) {
        let Selection::Matching { except, .. } = &mut self.selection else { return };
        let dead = self.looks.iter().filter(|(_, look)| look.reader.is_dead_letter);
        self.left_out = dead.map(|(key, _)| key.clone()).collect();
        self.looks.retain(|_, look| !look.reader.is_dead_letter);
        except.extend(self.left_out.iter().cloned());
    }

    pub(super) fn has_only_dead_letters(&self) -> bool {
        !self.looks.is_empty() && self.looks.values().all(|look| look.reader.is_dead_letter)
    }

    /// Looks at those of `keys` that it has not seen.
    pub(super) async fn look_at(
        &mut self,
        keys: impl IntoIterator<Item = Vec<u8>>,
    ) -> Result<(), Error> {
        let mut looks = Vec::new();
        for key in keys.into_iter().filter(|key| !self.looks.contains_key(key)) {
            looks.push(self.look(key));
        }
        if self.archive.is_some() && self.looks.len() + looks.len() > MAX_STREAMS_WITH_ARCHIVE {
            return Err(Error::invalid(format_args!(
                "an archive can be read beside at most {MAX_STREAMS_WITH_ARCHIVE} streams; replay the file by itself"
            )));
        }
        let looks = futures_util::stream::iter(looks).buffer_unordered(AT_ONCE);
        let looks: Vec<Look> = looks.try_collect().await?;
        self.looks.extend(looks.into_iter().map(|look| (look.reader.key.clone(), look)));
        Ok(())
    }

    fn look(&self, key: Vec<u8>) -> impl Future<Output = Result<Look, Error>> + use<> {
        let mut reader = Reader::new(self.source.clone(), key.clone());
        let (archive, is_only) = (self.archive.clone(), self.selection.only().is_some());
        async move {
            let info = reader.info().await?;
            if let Some(path) = archive {
                let head = info.as_ref().map_or(StreamId::MAX, StreamInfo::head);
                let check = move || Archive::check(&path, &key, is_only, head);
                reader.archive = off_thread(check).await?;
            }
            Ok(Look { reader, info })
        }
    }

    /// Refuses a new job whose key is no stream. A follower waits for one that is missing.
    pub(super) fn check_keys(&self) -> Result<(), Error> {
        if self.selection.is_pattern() {
            return match self.looks.is_empty() && !self.follows {
                true if !self.left_out.is_empty() => Err(Error::invalid(
                    "only dead-letter streams match, and a pattern leaves those out; give their keys",
                )),
                true => Err(Error::invalid(
                    "no stream matches; check the pattern and the database number",
                )),
                false => Ok(()),
            };
        }
        for (key, look) in &self.looks {
            let name = self.selection.only().map_or(format!(" {}", shown(key)), |_| String::new());
            match look.info {
                Err(Absent::WrongType) => {
                    let message = format!("the key{name} is not a stream (WRONGTYPE)");
                    return Err(Error::new(Cause::Invalid, message).with_code("WRONGTYPE"));
                }
                Err(Absent::Missing) if self.archive.is_none() && !self.follows => {
                    return Err(Error::invalid(format_args!(
                        "there is no such key{name}; check its spelling and the database number"
                    )));
                }
                _ => {}
            }
        }
        Ok(())
    }

    pub(super) fn infos(&self) -> impl Iterator<Item = &StreamInfo> + Clone {
        self.looks.values().filter_map(|look| look.info.as_ref().ok())
    }

    pub(super) fn missing_keys(&self) -> Vec<Vec<u8>> {
        let missing = self.looks.iter().filter(|(_, look)| look.info.is_err());
        missing.map(|(key, _)| key.clone()).collect()
    }

    pub(super) fn key_of<'a>(&'a self, stream: &'a StreamState) -> &'a [u8] {
        stream.key.as_deref().or(self.selection.only()).unwrap_or_default()
    }

    pub(super) fn reader(&self, key: &[u8]) -> Reader {
        let new = || Reader::new(self.source.clone(), key.to_vec());
        self.looks.get(key).map_or_else(new, |look| look.reader.clone())
    }

    pub(super) fn without_following(&self) -> Self {
        Self { follows: false, ..self.clone() }
    }

    /// If the replay follows, the id up to which its window can grow.
    pub(super) fn follows_to(&self, state: &JobState) -> Option<StreamId> {
        self.follows.then(|| self.end(state))
    }

    fn end(&self, state: &JobState) -> StreamId {
        state.last.map_or(StreamId::MAX, |last| self.source.options.filter.widen_end(last.0))
    }

    /// Gives a new job its streams.
    pub(super) async fn freeze(&self, state: &mut JobState) -> Result<(), Error> {
        let streams = self.looks.keys().map(|key| Arc::new(self.frozen(key, state, false)));
        state.streams = streams.collect();
        self.look_again(state).await
    }

    /// The state of a stream that has come to match the pattern since the job started.
    pub(super) fn latecomer(&self, key: &[u8], state: &JobState) -> StreamState {
        let mut stream = self.frozen(key, state, true);
        let Some(Look { reader, info }) = self.looks.get(key) else { return stream };
        stream.tracker.observe(info.clone().ok(), None, reader.archived());
        stream
    }

    fn frozen(&self, key: &[u8], state: &JobState, is_late: bool) -> StreamState {
        let look = self.looks.get(key);
        let info = look.and_then(|look| look.info.as_ref().ok());
        let archive = look.and_then(|look| look.reader.archived());
        let (after, end) = (state.after.map(|after| after.0), self.end(state));
        let head = info.map_or(StreamId::MAX, StreamInfo::head);
        let mut start = after.map(|after| self.source.options.filter.widen_start(after));
        start = start.or(archive.map(|archive| archive.first.min(head).previous()));
        if is_late {
            // The stream is new, so any entry that it lacks was lost while the job ran, and is a gap.
            // A server without counters cannot show that, so there reading starts at the head.
            let counts = info.is_none_or(|info| info.counters.is_some());
            start = if counts {
                start.or(Some(StreamId::MIN))
            } else {
                start.max(Some(head.previous()))
            };
        }
        let mut tracker = GapTracker::new(start, after.unwrap_or_default(), info);
        // If the stream still has the archive's last id, comparing the two shows whether the archive is
        // of this stream.
        tracker.anchor = archive.map(|archive| archive.last.clone());
        tracker.freeze(end, info, archive);
        if let Some(archive) = archive {
            tracker.take_in_archive(archive, info);
        }
        if info.is_none() && self.archive.is_some() {
            tracker.end_without_stream(end);
        }
        let key = self.selection.only().is_none().then(|| key.to_vec());
        StreamState { key, origin: StoredId(tracker.cursor), tracker, gaps: Vec::new() }
    }

    /// Brings an old job's streams up to date. If it catches up, `last` is its window's new end.
    pub(super) async fn resume(
        &mut self,
        state: &mut JobState,
        last: Option<StreamId>,
    ) -> Result<(), Error> {
        let keys: Vec<_> =
            state.streams.iter().map(|stream| self.key_of(stream).to_vec()).collect();
        self.look_at(keys.clone()).await?;
        if !self.catches_up {
            return self.look_again(state).await;
        }
        let last = last.map(StoredId);
        if self.source.options.filter.event_time.is_some()
            && state.last.is_some_and(|old| Some(old) != last)
        {
            return Err(Error::invalid(
                "a job that chooses by event time cannot catch up beyond its end, because it has already skipped later events; start a new job at that time",
            ));
        }
        state.last = last;
        let (end, mut new) = (self.end(state), self.looks.iter().collect::<BTreeMap<_, _>>());
        for (key, stream) in keys.iter().zip(&mut state.streams) {
            let Some(Look { reader, info }) = new.remove(key) else { continue };
            Arc::make_mut(stream).tracker.extend(end, info.as_ref().ok(), reader.archived());
        }
        self.look_again(state).await?;
        check_count(state.streams.len() + new.len())?;
        let new: Vec<_> = new.keys().map(|key| Arc::new(self.latecomer(key, state))).collect();
        state.streams.extend(new);
        Ok(())
    }

    /// Compares each stream with what the checkpoint remembers of it.
    async fn look_again(&self, state: &mut JobState) -> Result<(), Error> {
        let (has_finished, mut looks) = (state.is_finished(), Vec::new());
        for stream in &mut state.streams {
            let Some(look) = self.looks.get(self.key_of(stream)).cloned() else { continue };
            let tracker = &mut Arc::make_mut(stream).tracker;
            if !tracker.is_finished() || self.catches_up {
                looks.push(look.compare(tracker, false));
            } else if has_finished {
                looks.push(look.compare(tracker, true));
            }
        }
        futures_util::stream::iter(looks).buffer_unordered(AT_ONCE).try_collect().await
    }
}

impl Look {
    async fn compare(self, tracker: &mut GapTracker, has_finished: bool) -> Result<(), Error> {
        let (mut reader, info) = (self.reader, self.info.ok());
        let anchor = tracker.anchor.as_ref().filter(|_| info.is_some()).map(|anchor| anchor.id);
        // XINFO is read after the probe, so that it reflects any trim or deletion that the probe saw.
        let (anchor_now, info) = match anchor {
            Some(id) => (Some(reader.probe(id).await?), reader.info().await?.ok()),
            None => (None, info),
        };
        if !has_finished {
            tracker.observe(info, anchor_now, reader.archived());
        } else if anchor.is_some()
            && reader.archived().is_none()
            && info.is_some_and(|info| tracker.is_replaced(&info, anchor_now))
        {
            return Err(Error::invalid(
                "the target has finished a job of this name from another stream; under another name, all entries apply",
            ));
        }
        Ok(())
    }
}
