//! How far a job is behind its streams as they are now.

use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt};

use super::reader::{ReadRange, Reader};
use super::running::RunningReplay;
use super::survey::{AT_ONCE, Survey};
use super::{Replay, Summary};
use crate::streams::entry::Entry;
use crate::streams::sink::{Checkpoint, JobProgress, StreamState};
use crate::verdict::Error;

/// Where the stream's counters do not tell how many entries wait, so many pages are counted.
const MAX_COUNTED_PAGES: usize = 4;

/// The [lag](Summary::lag) of the job at `checkpoint`, were it to catch up now. It only reads.
///
/// # Errors
/// If the server cannot be asked.
pub async fn job_backlog(replay: Replay, checkpoint: Checkpoint) -> Result<Summary, Error> {
    let (replay, mut state) = (replay.catch_up(true), *checkpoint.0);
    let (survey, last) = (Survey::of(&replay), state.last.map(|last| last.0));
    let mut survey = survey.await?;
    survey.resume(&mut state, last).await?;
    let mut counts = Vec::new();
    for stream in &mut state.streams {
        let reader = survey.reader(survey.key_of(stream));
        counts.push(count(reader, Arc::make_mut(stream), replay.options.page_bytes / AT_ONCE));
    }
    let counts = futures_util::stream::iter(counts).buffer_unordered(AT_ONCE);
    let counts: Vec<Option<u64>> = counts.try_collect().await?;
    let job = JobProgress::new(String::new(), state, true);
    let end_of_grace = replay.options.end_of_grace();
    let mut running = RunningReplay::new(replay, job, false, end_of_grace);
    running.report_progress();
    Ok(Summary { waiting: counts.into_iter().sum(), ..running.reporter.summary })
}

/// How many entries wait. It also notes the first of them in the tracker.
async fn count(
    mut reader: Reader,
    stream: &mut StreamState,
    page_bytes: usize,
) -> Result<Option<u64>, Error> {
    let tracker = &mut stream.tracker;
    let (after, through) = (tracker.cursor, tracker.through);
    let mut ids = ReadRange { after, through, reach: through, anchor: None };
    let mut count = 0;
    for _ in 0..MAX_COUNTED_PAGES {
        if ids.after >= ids.through {
            break;
        }
        let page = reader.page(ids, page_bytes).await?;
        if count == 0 {
            tracker.pass(0, None, tracker.cursor, page.entries.first().map(Entry::id));
        }
        ids.after = page.through;
        count += page.entries.len() as u64;
    }
    Ok(tracker.waiting().or((ids.after >= ids.through).then_some(count)))
}
