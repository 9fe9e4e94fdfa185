//! Keeps a follower's streams up to date: it hears of new entries, looks for new streams, and notices
//! when the window's end has passed.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, SystemTime};

use tokio::task::JoinSet;
use tokio::time::Instant;

use super::read_ahead::{OpenStreams, open};
use super::selection::check_count;
use super::survey::Survey;
use crate::connection::{Request, after};
use crate::context::Context;
use crate::resp::Reply;
use crate::streams::entry::StreamId;
use crate::streams::sink::{JobState, StreamState};
use crate::streams::waiter::{News, Waiter, Watched};
use crate::verdict::Error;

/// XREAD does not wake for a stream that is deleted or replaced, so each is also looked at this often.
const LOOK_EVERY: Duration = Duration::from_secs(5);
/// A master that is demoted goes on answering reads, so it is asked this often what it is.
const CHECK_ROLE_EVERY: Duration = Duration::from_secs(1);
/// SCAN walks all keys. So the pause between two is also a multiple of the time that one took.
const SCAN_EVERY: Duration = Duration::from_secs(2);
const SCAN_PAUSE_FACTOR: u32 = 50;

pub(super) struct Following {
    waiter: Waiter,
    /// The job's window, without its streams.
    window: JobState,
    end: StreamId,
    has_end_passed: bool,
    next_look: Instant,
    next_role_check: Instant,
    scan: JoinSet<Scanned>,
    scan_pause: Duration,
    /// What the last scan found, until its new keys are taken up.
    scanned: BTreeSet<Vec<u8>>,
}

type Scanned = (Result<BTreeSet<Vec<u8>>, Error>, Duration);

impl Following {
    pub(super) fn new(survey: &Survey, state: &JobState, end: StreamId) -> Self {
        survey.source.is_followed.store(true, Ordering::Relaxed);
        let mut following = Self {
            waiter: Waiter::new(survey.source.options.context.clone()),
            window: JobState { streams: Vec::new(), ..state.clone() },
            end,
            has_end_passed: false,
            next_look: Instant::now(),
            next_role_check: Instant::now(),
            scan: JoinSet::new(),
            scan_pause: SCAN_EVERY,
            scanned: BTreeSet::new(),
        };
        following.plan_look();
        following
    }

    /// Takes in what has happened since the last round, without waiting. Returns the new streams.
    pub(super) async fn update(
        &mut self,
        streams: &mut OpenStreams,
    ) -> Result<Vec<Arc<StreamState>>, Error> {
        hear(streams, self.waiter.so_far()?);
        if let Some(Ok(scanned)) = self.scan.try_join_next() {
            self.take_in(scanned)?;
        }
        let Survey { selection, source, .. } = &streams.survey;
        if selection.is_pattern() && self.scan.is_empty() {
            let (selection, context) = (selection.clone(), source.options.context.clone());
            let pause = self.scan_pause;
            self.scan.spawn(async move {
                tokio::time::sleep(pause).await;
                let started = Instant::now();
                (selection.keys(&context).await, started.elapsed())
            });
        }
        if Instant::now() >= self.next_role_check {
            source.options.context.topology.leave_demoted_source().await?;
            self.next_role_check = Instant::now() + CHECK_ROLE_EVERY;
        }
        if Instant::now() >= self.next_look && !self.has_end_passed {
            self.has_end_passed = has_passed(&source.options.context, self.end).await?;
            if self.has_end_passed {
                self.scanned = selection.keys(&source.options.context).await?;
            }
            streams.merge.inputs.iter_mut().for_each(|input| input.hear(None));
            self.plan_look();
        }
        let found = self.take_up_new_streams(streams).await?;
        // While one stream is busy, the others are still waited for.
        if streams.readers.len() > 1 {
            self.waiter.arm(watched(streams)).await?;
        }
        Ok(found)
    }

    /// After a read of some streams, asks whether their neighbours have earlier entries by now. So
    /// on one server, live entries too are delivered in the order of their times.
    pub(super) async fn look_beside(
        &mut self,
        read: &[usize],
        streams: &mut OpenStreams,
    ) -> Result<(), Error> {
        if streams.readers.len() > 1 && !read.is_empty() {
            let keys: Vec<_> = read.iter().map(|&index| &streams.readers[index].key[..]).collect();
            let news = self.waiter.ask_beside(&keys, watched(streams)).await?;
            hear(streams, news);
        }
        Ok(())
    }

    /// Whether no stream can get another entry of the window.
    pub(super) fn is_over(&self, streams: &OpenStreams) -> bool {
        let are_complete = streams.merge.inputs.iter().all(|input| input.newest().is_none());
        self.has_end_passed || (are_complete && !streams.survey.selection.is_pattern())
    }

    /// Returns once there may be something to do.
    pub(super) async fn wait(&mut self, streams: &mut OpenStreams) -> Result<(), Error> {
        self.waiter.arm(watched(streams)).await?;
        tokio::select! {
            news = self.waiter.next() => hear(streams, news?),
            Some(Ok(scanned)) = self.scan.join_next() => self.take_in(scanned)?,
            () = tokio::time::sleep_until(self.next_look.min(self.next_role_check)) => {},
        }
        Ok(())
    }

    fn plan_look(&mut self) {
        let left = |end: SystemTime| end.duration_since(SystemTime::now()).unwrap_or_default();
        let pause = self.end.time().filter(|_| self.end.is_a_time()).map_or(LOOK_EVERY, left);
        self.next_look = after(Instant::now(), pause.clamp(LOOK_EVERY / 50, LOOK_EVERY));
    }

    fn take_in(&mut self, (keys, took): Scanned) -> Result<(), Error> {
        self.scan_pause = SCAN_EVERY.max(took.saturating_mul(SCAN_PAUSE_FACTOR));
        match keys {
            // The next scan makes up for it.
            Err(error) if error.cause().is_transient() => {}
            keys => self.scanned = keys?,
        }
        Ok(())
    }

    async fn take_up_new_streams(
        &mut self,
        streams: &mut OpenStreams,
    ) -> Result<Vec<Arc<StreamState>>, Error> {
        let mut keys = std::mem::take(&mut self.scanned);
        if !keys.is_empty() {
            streams.readers.iter().for_each(|reader| _ = keys.remove(&reader.key));
        }
        check_count(streams.readers.len() + keys.len())?;
        streams.survey.look_at(keys.iter().cloned()).await?;
        let mut found = Vec::new();
        for key in keys {
            let stream = streams.survey.latecomer(&key, &self.window);
            let index = streams.readers.len();
            let (mut input, reader) = open(&streams.survey, index, &stream, Some(self.end));
            input.hear(None);
            streams.merge.inputs.push(input);
            streams.readers.push(reader);
            self.waiter.disarm(&key).await?;
            found.push(Arc::new(stream));
        }
        Ok(found)
    }
}

fn hear(streams: &mut OpenStreams, news: Vec<News>) {
    news.into_iter().for_each(|news| streams.merge.inputs[news.index].hear(news.entry));
}

fn watched(streams: &OpenStreams) -> Vec<Watched<'_>> {
    let mut watched = Vec::new();
    for (input, reader) in streams.merge.inputs.iter().zip(&streams.readers) {
        // One key of another type would make XREAD fail for all.
        if let Some(after) = input.newest().filter(|_| !reader.is_wrong_type) {
            watched.push(Watched { index: input.index, key: &reader.key, after });
        }
    }
    watched
}

/// Whether the clock of every master is past `end`. Where TIME is denied, this machine's decides.
async fn has_passed(context: &Context, end: StreamId) -> Result<bool, Error> {
    let is_over_here =
        |time| SystemTime::now().duration_since(time).is_ok_and(|ago| ago.as_millis() > 0);
    if !end.is_a_time() || !end.time().is_some_and(is_over_here) {
        return Ok(false);
    }
    let topology = &context.topology;
    for master in topology.routes().await?.masters() {
        let connection = master.shared(topology.default_database()).await?;
        let time = connection.ask(Request::of(["TIME"])).await?;
        let numbers = time.replies().flat_map(Reply::elements);
        let numbers: Vec<u64> = numbers.filter_map(|part| part.as_str()?.parse().ok()).collect();
        if let [seconds, micros] = numbers[..]
            && seconds.saturating_mul(1000).saturating_add(micros / 1000) <= end.millis()
        {
            return Ok(false);
        }
    }
    Ok(true)
}
