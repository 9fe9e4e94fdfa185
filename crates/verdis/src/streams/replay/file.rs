//! A file as all that a replay reads: an export, or dead letters.
//!
//! Its entries are delivered in the order of its lines. A job remembers how many it has passed and a
//! digest of those lines, so later ones can be corrected or added between runs. On a Cluster it also
//! remembers the lines that it has sent, since a slot knows a line only by its number.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use super::Replay;
use super::archive::off_thread;
use super::entry_lines::EntryLines;
use super::merge::MergedPage;
use super::read_ahead::{Fetched, Pages};
use super::selection::Selection;
use crate::connection::lock;
use crate::streams::entry::{Entry, EntryLine, Naming, Position, StreamId};
use crate::streams::sink::{Change, FileState, JobState, RunOptions, SentLines, StateChange};
use crate::verdict::Error;

/// A file that has been checked from top to bottom.
#[derive(Clone)]
pub(super) struct EntryFile {
    path: PathBuf,
    selection: Selection,
    options: Arc<RunOptions>,
    len: u64,
    /// The numbers of the entries that repeat an earlier one.
    repeats: Arc<HashSet<u64>>,
    /// Those of the entries that applied in part, as only a repeat of theirs says.
    marked_later: Arc<HashSet<u64>>,
    /// Its lowest and highest id.
    pub(super) ids: Option<(StreamId, StreamId)>,
    /// Some idempotency keys start with the file's name, since nothing says what the stream's key was.
    pub(super) lacks_stream: bool,
}

impl EntryFile {
    /// Reads the whole file, so that a bad line is found before any effect.
    pub(super) fn check(
        replay: &Replay,
        path: &Path,
    ) -> impl Future<Output = Result<Self, Error>> + use<> {
        let file = Self {
            path: path.to_owned(),
            selection: replay.selection.clone(),
            options: Arc::new(replay.options.clone()),
            len: 0,
            repeats: Arc::default(),
            marked_later: Arc::default(),
            ids: None,
            lacks_stream: false,
        };
        off_thread(move || file.read_through())
    }

    fn read_through(mut self) -> Result<Self, Error> {
        let (mut lines, mut may_repeat) = (EntryLines::open(&self.path)?, false);
        let mut last_ids = HashMap::<Vec<u8>, StreamId>::new();
        while lines.advance()? {
            let line = lines.parse()?;
            let (id, key) = (line.id, line.original_key());
            if key.is_some_and(|key| !Entry::is_idempotency_key(key)) {
                return Err(lines.refusal("its key is not printable ASCII of 1 to 200 bytes"));
            }
            let stream = self.stream_of(&line);
            if stream.is_none()
                && matches!(&self.selection, Selection::Listed(keys) if !keys.is_empty())
            {
                return Err(lines.refusal("the line does not name its stream; give one key only"));
            }
            let lacks_stream =
                stream.is_none() && key.is_none() && self.options.rule.source.is_none();
            let before = last_ids.insert(stream.unwrap_or_default().to_vec(), id);
            may_repeat |= before >= Some(id) || key.is_some();
            self.lacks_stream |= lacks_stream;
            self.ids = Some(self.ids.map_or((id, id), |(low, high)| (low.min(id), high.max(id))));
            self.len += 1;
        }
        if self.len > 0 && !last_ids.keys().any(|stream| self.is_selected(stream)) {
            let path = self.path.display();
            return Err(Error::invalid(format_args!("{path} holds only entries of other streams")));
        }
        if may_repeat {
            [self.repeats, self.marked_later] = self.find_repeats()?.map(Arc::new);
        }
        Ok(self)
    }

    /// A dead letter is written at least once, so its file can hold an entry or an event twice.
    fn find_repeats(&self) -> Result<[HashSet<u64>; 2], Error> {
        let mut lines = EntryLines::open(&self.path)?;
        let (mut entries, mut events) = (HashMap::new(), HashMap::new());
        let (mut repeats, mut marked_later) = (HashSet::new(), HashSet::new());
        for number in 1..=self.len {
            advance(&mut lines)?;
            let line = lines.parse()?;
            let name = [self.stream_of(&line).unwrap_or_default(), b"/"].concat();
            let name = hash::<16>(&[&name, line.id.to_string().as_bytes()]);
            let fields = hash::<8>(&[entry_of(&line, Naming::default())?.digest().as_bytes()]);
            let (first_fields, first) = *entries.entry(name).or_insert((fields, number));
            if first_fields != fields {
                return Err(lines.refusal(format_args!(
                    "an earlier line has the id {} too, with other fields; remove one of them",
                    line.id
                )));
            }
            let event = line.original_key().map(|key| hash::<16>(&[key.as_bytes()]));
            let first =
                event.map_or(first, |event| first.min(*events.entry(event).or_insert(first)));
            if first < number {
                repeats.insert(number);
                marked_later.extend(line.effects_possible().then_some(first));
            }
        }
        Ok([repeats, marked_later])
    }

    /// Makes `state` a job's that reads this file, unless it has passed other lines than these.
    pub(super) async fn resume(&self, state: &mut JobState) -> Result<(), Error> {
        let (file, reached) = (self.clone(), state.file.unwrap_or_default());
        let sent = state.sent.filter(|sent| sent.count > reached.passed);
        off_thread(move || {
            file.open_after(reached)?;
            sent.map_or(Ok(()), |sent| file.check_sent(sent))
        })
        .await?;
        state.sent = sent;
        state.file = Some(FileState { len: self.len, ..reached });
        Ok(())
    }

    /// The file after its first `count` entries, if their lines have this digest.
    fn skip(&self, count: u64, expected: u64) -> Result<Option<EntryLines>, Error> {
        let (mut lines, mut digest, mut passed) = (EntryLines::open(&self.path)?, 0, 0);
        while passed < count && lines.advance()? {
            digest = chain(digest, lines.text());
            passed += 1;
        }
        Ok(((digest, passed) == (expected, count)).then_some(lines))
    }

    fn open_after(&self, reached: FileState) -> Result<EntryLines, Error> {
        self.skip(reached.passed, reached.digest)?.ok_or_else(|| {
            Error::invalid(format_args!(
                "{} does not start with the {} that the job has passed; undo that change, since under another name or after forgetting the job all entries apply again",
                self.path.display(),
                entries(reached.passed)
            ))
        })
    }

    fn check_sent(&self, sent: SentLines) -> Result<(), Error> {
        self.skip(sent.count, sent.digest)?.map(drop).ok_or_else(|| {
            Error::invalid(format_args!(
                "{} does not start with the {} that the job has sent, which may have applied in some slots of the Cluster; undo that change, go on with a dead letter, and correct there what fails",
                self.path.display(),
                entries(sent.count)
            ))
        })
    }

    /// As if it ended after `len` entries.
    pub(super) fn cut_to(&self, len: u64) -> Self {
        Self { len, ..self.clone() }
    }

    /// Its pages from the job's position on. Only entries in `after < id <= through` are in them.
    pub(super) fn pages(self, reached: FileState, window: (StreamId, StreamId)) -> FilePages {
        FilePages(Arc::new(Mutex::new(OpenFile { file: self, lines: None, reached, window })))
    }

    fn stream_of<'a>(&'a self, line: &'a EntryLine<'_>) -> Option<&'a [u8]> {
        line.stream().or(line.origin()).or(self.selection.only())
    }

    fn is_selected(&self, stream: &[u8]) -> bool {
        match &self.selection {
            Selection::One(key) => key == stream,
            Selection::Listed(keys) => keys.is_empty() || keys.contains(stream),
            Selection::Matching { .. } => false,
        }
    }

    fn naming(&self, line: &EntryLine<'_>, number: u64, digest: u64) -> Naming {
        let stream = self.stream_of(line);
        let name = stream.unwrap_or(self.path.file_name().unwrap_or_default().as_encoded_bytes());
        let position = Position::Line { number, digest };
        Naming {
            stream: stream.unwrap_or_default().to_vec(),
            original_key: line.original_key().map(str::to_owned),
            is_repeat: self.repeats.contains(&number),
            effects_possible: line.effects_possible() || self.marked_later.contains(&number),
            ..Naming::new(&self.options.rule, name, line.stream().is_some(), position)
        }
    }
}

pub(super) struct FilePages(Arc<Mutex<OpenFile>>);

struct OpenFile {
    file: EntryFile,
    lines: Option<EntryLines>,
    reached: FileState,
    window: (StreamId, StreamId),
}

impl OpenFile {
    fn read(&mut self) -> Result<Fetched, Error> {
        let Self { file, lines, reached, window: (after, through) } = self;
        if reached.passed >= file.len {
            return Ok(Fetched::End);
        }
        let lines = match lines {
            Some(lines) => lines,
            closed => closed.insert(file.open_after(*reached)?),
        };
        let (mut entries, mut bytes) = (Vec::new(), 0);
        while reached.passed < file.len
            && entries.len() < file.options.page_entries
            && bytes < file.options.page_bytes
        {
            advance(lines)?;
            let (line, digest) = (lines.parse()?, chain(reached.digest, lines.text()));
            reached.passed += 1;
            reached.digest = digest;
            reached.id = line.id;
            bytes += lines.text().len();
            let is_selected = file.is_selected(file.stream_of(&line).unwrap_or_default());
            if is_selected && (line.id > *after || *after == StreamId::MIN) && line.id <= *through {
                entries.push(entry_of(&line, file.naming(&line, reached.passed, digest))?);
            }
        }
        let steps = vec![StateChange { at: entries.len(), change: Change::File(*reached) }];
        Ok(Fetched::Page(MergedPage { entries, steps }))
    }
}

impl Pages for FilePages {
    async fn next(&mut self) -> Result<Fetched, Error> {
        let file = self.0.clone();
        off_thread(move || lock(&file).read()).await
    }
}

fn advance(lines: &mut EntryLines) -> Result<(), Error> {
    if lines.advance()? {
        Ok(())
    } else {
        Err(lines.refusal("the file became shorter while it was read"))
    }
}

fn entry_of(line: &EntryLine<'_>, naming: Naming) -> Result<Entry, Error> {
    let mut wire = Vec::new();
    line.encode(&mut wire);
    let entry = Entry::at(wire.into(), 0, &Arc::new(naming));
    entry.ok_or_else(|| Error::invalid("an entry of the file cannot be read"))
}

fn entries(count: u64) -> String {
    if count == 1 { "entry".to_owned() } else { format!("{count} entries") }
}

/// The digest of the lines so far, from that of the lines before.
fn chain(before: u64, line: &[u8]) -> u64 {
    u64::from_le_bytes(hash(&[&before.to_le_bytes(), line]))
}

fn hash<const N: usize>(parts: &[&[u8]]) -> [u8; N] {
    let mut hasher = blake3::Hasher::new();
    parts.iter().for_each(|part| _ = hasher.update(part));
    let hash = hasher.finalize();
    std::array::from_fn(|index| hash.as_bytes()[index])
}
