//! The task that reads one page ahead of the sink.

use std::sync::Arc;

use futures_util::StreamExt;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;

use super::follow::Following;
use super::merge::{Merge, MergedPage};
use super::merge_input::MergeInput;
use super::reader::Reader;
use super::survey::{AT_ONCE, Survey};
use crate::streams::entry::{Naming, StreamId};
use crate::streams::sink::{JobState, StreamState};
use crate::verdict::{Cause, Error};

pub(super) enum Fetched {
    Page(MergedPage),
    /// Streams that have come to match the pattern. They are added to the job's, in this order.
    Found(Vec<Arc<StreamState>>),
    End,
}

/// Where pages come from.
pub(super) trait Pages: Send + 'static {
    fn next(&mut self) -> impl Future<Output = Result<Fetched, Error>> + Send;
}

/// Dropping this ends the task.
pub(super) struct ReadAhead {
    reads: mpsc::Receiver<Result<Fetched, Error>>,
    task: JoinHandle<()>,
}

impl ReadAhead {
    pub(super) fn start(mut pages: impl Pages) -> Self {
        let (sender, reads) = mpsc::channel(1);
        let task = tokio::spawn(async move {
            // Reserving first keeps it to one page in use and one ahead.
            while let Ok(slot) = sender.reserve().await {
                let read = pages.next().await;
                let is_last = matches!(read, Ok(Fetched::End) | Err(_));
                slot.send(read);
                if is_last {
                    return;
                }
            }
        });
        Self { reads, task }
    }

    pub(super) async fn next(&mut self) -> Result<Fetched, Error> {
        self.reads.recv().await.unwrap_or_else(|| Err(Cause::Cancelled.into()))
    }
}

impl Drop for ReadAhead {
    fn drop(&mut self) {
        self.task.abort();
    }
}

/// A job's streams, read from their cursors on.
pub(super) struct StreamPages {
    streams: OpenStreams,
    following: Option<Following>,
}

pub(super) struct OpenStreams {
    pub(super) survey: Survey,
    pub(super) merge: Merge,
    /// In the order of the merge's inputs.
    pub(super) readers: Vec<Reader>,
}

impl StreamPages {
    /// With `starts_at_head`, what is trimmed before a stream's first page is read is no gap.
    pub(super) fn new(survey: Survey, state: &JobState, starts_at_head: bool) -> Self {
        let follows_to = survey.follows_to(state);
        let (mut inputs, mut readers) = (Vec::new(), Vec::new());
        for (index, stream) in state.streams.iter().enumerate() {
            let (mut input, reader) = open(&survey, index, stream, follows_to);
            // A stream that is empty now has no history that could explain a loss.
            input.starts_at_head =
                starts_at_head && input.archive.is_none() && input.first_unread().is_some();
            input.hear(None);
            inputs.push(input);
            readers.push(reader);
        }
        let following = follows_to.map(|end| Following::new(&survey, state, end));
        let merge = Merge::new(inputs, survey.source.options.page_bytes);
        Self { streams: OpenStreams { survey, merge, readers }, following }
    }
}

pub(super) fn open(
    survey: &Survey,
    index: usize,
    stream: &StreamState,
    follows_to: Option<StreamId>,
) -> (MergeInput, Reader) {
    let (key, rule) = (survey.key_of(stream), &survey.source.options.rule);
    let mut reader = survey.reader(key);
    reader.naming = match stream.key {
        Some(_) => Naming::one_of_many(rule, key, index),
        None => Naming::only(rule, key),
    };
    let mut input = MergeInput::new(index, stream.clone(), follows_to);
    input.archive = reader.archived().cloned();
    input.entry_bytes = reader.entry_bytes;
    (input, reader)
}

impl OpenStreams {
    async fn fetch(&mut self, wanted: &[usize]) -> Result<(), Error> {
        let mut readers: Vec<_> = self.readers.iter_mut().map(Some).collect();
        let mut reads = Vec::new();
        for &index in wanted {
            let Some(reader) = readers[index].take() else { continue };
            let input = &self.merge.inputs[index];
            let (ids, bytes) = (input.unread(), input.share);
            reads.push(async move { (index, reader.page(ids, bytes).await) });
        }
        let mut pages = futures_util::stream::iter(reads).buffer_unordered(AT_ONCE);
        while let Some((index, page)) = pages.next().await {
            self.merge.receive(index, page?);
        }
        Ok(())
    }
}

impl Pages for StreamPages {
    async fn next(&mut self) -> Result<Fetched, Error> {
        let Self { streams, following } = self;
        loop {
            if let Some(following) = following {
                let found = following.update(streams).await?;
                if !found.is_empty() {
                    return Ok(Fetched::Found(found));
                }
            }
            let wanted = streams.merge.wanted();
            streams.fetch(&wanted).await?;
            if let Some(following) = following {
                following.look_beside(&wanted, streams).await?;
            }
            let page = streams.merge.take();
            if !page.steps.is_empty() {
                return Ok(Fetched::Page(page));
            }
            if streams.merge.is_idle() {
                match following {
                    Some(following) if !following.is_over(streams) => {
                        following.wait(streams).await?
                    }
                    _ => return Ok(Fetched::End),
                }
            }
        }
    }
}
