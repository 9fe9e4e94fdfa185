//! A batch as the caller builds it: encoded commands side by side, and notes on a few of them.

use std::borrow::Borrow;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use redis::{Arg, Cmd, Pipeline};

use super::sequence::SequencePlace;
use super::{Durability, Queued};
use crate::receipt::{Baseline, Mode};
use crate::resp::{Arguments, encode, encode_header, encode_string};
use crate::verdict::{Class, Condition, Error, Nature};

/// Operations to send in order. Each gets a verdict at the index it was pushed at.
///
/// A redis-rs [`Pipeline`] or [`Cmd`] converts into a batch as it is. Commands that the pipeline
/// ignores keep their index and verdict.
///
/// ```
/// use verdis::{Batch, redis::{self, Cmd}};
///
/// let mut batch = Batch::new();
/// batch.push(Cmd::set("greeting", "hello")).label("refresh-17").safe_to_resend();
/// batch.push(Cmd::incr("balance:7", 25)).once("payment-8841");
/// batch.push_group(redis::pipe().decr("stock", 1).rpush("orders", 17));
/// assert_eq!(batch.len(), 4);
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct Batch {
    pub(crate) wire: Wire,
    pub(crate) ops: Vec<Op>,
    pub(crate) database: Option<i64>,
    pub(crate) durability: Option<Durability>,
    pub(crate) actor: Option<Arc<str>>,
    /// The client's actor does not apply to it.
    pub(crate) is_unaudited: bool,
    pub(crate) link: Option<Arc<SequencePlace>>,
    pub(crate) origin: Origin,
    pub(crate) misuse: Option<Error>,
    /// It was made from one `Cmd`, so it decodes as that reply and not as a list of one.
    pub(crate) is_lone_command: bool,
    pub(crate) has_blocking: bool,
    /// It runs or loads a script.
    pub(crate) has_scripts: bool,
    /// The script that its calls of the receipt script have pasted in.
    pub(crate) pasted: Option<Arc<crate::receipt::UserScript>>,
    /// False if no operation has options, blocks or is refused, so that the checks can be skipped.
    pub(crate) needs_check: bool,
}

/// Where a batch's operations came from.
#[derive(Clone, Default)]
pub(crate) enum Origin {
    #[default]
    Caller,
    /// They are the writes of a transaction's attempt. `caller` is the call and the attempt's number.
    Transaction { caller: (Arc<str>, u32), is_watched: bool },
}

/// The encoded commands: growable while the batch is built, shared once it is sent.
#[derive(Clone)]
pub(crate) enum Wire {
    Open(Vec<u8>),
    Sealed(bytes::Bytes),
}

#[derive(Clone)]
pub(crate) struct Op {
    /// Where its command ends in the wire.
    pub(crate) end: usize,
    pub(crate) class: Class,
    pub(crate) note: Option<Box<OperationOptions>>,
}

#[derive(Clone, Default)]
pub(crate) struct OperationOptions {
    pub(crate) group: Option<Range<usize>>,
    pub(crate) label: Option<Arc<str>>,
    pub(crate) condition: Option<Condition>,
    pub(crate) safe_to_resend: bool,
    pub(crate) once: Option<Arc<str>>,
    /// Verdis made up its id, so reports and logs do not show it.
    pub(crate) is_id_private: bool,
    pub(crate) supersede: bool,
    /// A script as `EVAL` with its source, once that is known.
    pub(crate) with_source: Option<Arc<[u8]>>,
    /// What an earlier report knew.
    pub(crate) past: Option<EarlierAttempts>,
}

#[derive(Clone)]
pub(crate) struct EarlierAttempts {
    pub(crate) attempts: u32,
    pub(crate) was_unknown: bool,
    pub(crate) doubt: Option<FirstSend>,
    pub(crate) mode: Mode,
}

/// The call name and baseline of a once-operation's first send. Every resend repeats them.
#[derive(Clone, Debug)]
pub(crate) struct FirstSend {
    pub(crate) call: Arc<str>,
    pub(crate) baseline: Arc<Baseline>,
}

impl Batch {
    /// An empty batch.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a command.
    pub fn push(&mut self, command: impl Borrow<Cmd>) -> Queued<'_> {
        let command = command.borrow();
        let wire = self.wire.open();
        if command.in_scan_mode() {
            command.write_packed_command(wire);
        } else {
            encode_header(wire, b'*', command.args_iter().len());
            for argument in command.args_iter() {
                if let Arg::Simple(argument) = argument {
                    encode_string(wire, argument);
                }
            }
        }
        self.close_command()
    }

    /// Adds a command given as its name and arguments, without building a [`Cmd`].
    pub fn push_arguments<I>(&mut self, arguments: I) -> Queued<'_>
    where
        I: IntoIterator<Item: AsRef<[u8]>, IntoIter: ExactSizeIterator>,
    {
        encode(self.wire.open(), arguments);
        self.close_command()
    }

    /// Adds commands that run as one atomic group, as in MULTI/EXEC. Each has its own verdict.
    ///
    /// Their labels and conditions carry over. `once` and `safe_to_resend` belong on the group.
    pub fn push_group(&mut self, commands: impl Into<Batch>) -> Queued<'_> {
        let group = commands.into();
        let start = self.len();
        let has_settings =
            group.database.is_some() || group.durability.is_some() || group.actor.is_some();
        if has_settings || group.notes().any(|note| note.once.is_some() || note.safe_to_resend) {
            let message = "inside a group, only labels and conditions can be set; set the rest on the group or its batch";
            self.misuse.get_or_insert_with(|| Error::invalid(message).at(start));
        }
        if group.link.is_some() {
            let message =
                "a batch of a sequence cannot join a group, where it would lose its place";
            self.misuse.get_or_insert_with(|| Error::invalid(message).at(start));
        }
        self.misuse = group.misuse.clone().or(self.misuse.take());
        for index in 0..group.len() {
            self.copy_from(&group, index);
        }
        self.group_from(start)
    }

    /// Runs the batch in this database and not in the client's.
    pub fn database(&mut self, database: i64) -> &mut Self {
        self.database = Some(database);
        self
    }

    /// Waits for replicas or the append-only file after the writes. See [`Operation::is_durable`].
    ///
    /// [`Operation::is_durable`]: crate::Operation::is_durable
    pub fn durability(&mut self, durability: Durability) -> &mut Self {
        self.durability = Some(durability);
        self
    }

    /// Records the batch's writes in the audit trail under this name, in place of the client's.
    pub fn actor(&mut self, actor: impl AsRef<str>) -> &mut Self {
        self.actor = Some(actor.as_ref().into());
        self
    }

    /// Leaves the batch out of the audit trail, though the client has an actor. It can then hold commands
    /// that cannot be audited, such as FCALL or a blocking pop.
    pub fn without_actor(&mut self) -> &mut Self {
        self.actor = None;
        self.is_unaudited = true;
        self
    }

    /// The actor that its writes are recorded under, given the client's.
    pub(crate) fn actor_or<'a>(&'a self, of_client: Option<&'a Arc<str>>) -> Option<&'a Arc<str>> {
        self.actor.as_ref().or(of_client.filter(|_| !self.is_unaudited))
    }

    /// One command, or a pipeline as one group, that applies at most once under `id`. See [`Queued::once`].
    ///
    /// Its report [decodes](crate::Report::decode) as it would without the id: for a `Cmd`, as that
    /// command's reply and not as a list of one.
    ///
    /// ```
    /// use verdis::{Batch, redis::Cmd};
    ///
    /// let batch = Batch::with_id("lock-17", Cmd::set_nx("lock", "mine"));
    /// ```
    pub fn with_id(id: impl AsRef<str>, commands: impl Into<Batch>) -> Self {
        let mut batch = commands.into();
        batch.give_id(id.as_ref());
        batch
    }

    pub(crate) fn give_id(&mut self, id: &str) {
        let queued = if self.len() > 1 {
            self.group_from(0)
        } else {
            Queued { range: 0..self.len(), batch: self }
        };
        queued.once(id);
    }

    /// The number of operations.
    #[must_use]
    pub fn len(&self) -> usize {
        self.ops.len()
    }

    /// Whether there are no operations.
    #[must_use]
    pub fn is_empty(&self) -> bool {
        self.ops.is_empty()
    }

    /// The name and arguments of the operation at `index`.
    #[must_use]
    pub fn arguments(&self, index: usize) -> Option<Arguments<'_>> {
        (index < self.len()).then(|| self.command(index))
    }

    pub(crate) fn copy_from(&mut self, other: &Self, index: usize) -> &mut OperationOptions {
        self.wire.open().extend_from_slice(other.encoded(index..index + 1));
        let _ = self.close_command();
        self.needs_check = true;
        let last = self.len() - 1;
        let note =
            OperationOptions { group: None, ..other.note(index).cloned().unwrap_or_default() };
        self.ops[last].note.insert(Box::new(note))
    }

    pub(crate) fn truncate(&mut self, len: usize) {
        let end = self.offset(len);
        self.wire.open().truncate(end);
        self.ops.truncate(len);
    }

    pub(crate) fn group_from(&mut self, start: usize) -> Queued<'_> {
        let range = start..self.len();
        Queued { batch: self, range: range.clone() }
            .annotate(|note| note.group = Some(range.clone()))
    }

    #[inline]
    fn close_command(&mut self) -> Queued<'_> {
        let index = self.len();
        let wire = self.wire.as_slice();
        let class = Class::of(Arguments::new(&wire[self.offset(index)..]));
        self.ops.push(Op { end: wire.len(), class, note: None });
        self.has_blocking |= class.nature == Nature::Blocking;
        self.has_scripts |= matches!(class.nature, Nature::Script | Nature::Scripting);
        self.needs_check |= matches!(class.nature, Nature::Refused | Nature::Blocking);
        self.is_lone_command = false;
        Queued { batch: self, range: index..index + 1 }
    }

    #[inline]
    pub(crate) fn offset(&self, index: usize) -> usize {
        index.checked_sub(1).map_or(0, |before| self.ops[before].end)
    }

    #[inline]
    pub(crate) fn encoded(&self, range: Range<usize>) -> &[u8] {
        &self.wire.as_slice()[self.offset(range.start)..self.offset(range.end)]
    }

    #[inline]
    pub(crate) fn command(&self, index: usize) -> Arguments<'_> {
        Arguments::new(self.encoded(index..index + 1))
    }

    pub(crate) fn commands(&self) -> impl Iterator<Item = Arguments<'_>> {
        (0..self.len()).map(|index| self.command(index))
    }

    #[inline]
    pub(crate) fn note(&self, index: usize) -> Option<&OperationOptions> {
        self.ops.get(index)?.note.as_deref()
    }

    pub(crate) fn group(&self, index: usize) -> Option<Range<usize>> {
        self.note(index)?.group.clone()
    }

    /// The operations that travel with the one at `index`: its group, or itself.
    pub(crate) fn unit(&self, index: usize) -> Range<usize> {
        self.group(index).unwrap_or(index..index + 1)
    }

    pub(crate) fn units(&self) -> impl Iterator<Item = Range<usize>> {
        self.units_in(0..self.len())
    }

    pub(crate) fn units_in(&self, range: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let next = move |start: usize| (start < range.end).then(|| self.unit(start));
        std::iter::successors(next(range.start), move |unit| next(unit.end))
    }

    pub(crate) fn notes(&self) -> impl Iterator<Item = &OperationOptions> {
        let noted = if self.needs_check { &self.ops[..] } else { &[] };
        noted.iter().filter_map(|op| op.note.as_deref())
    }

    pub(crate) fn has_ids(&self) -> bool {
        self.notes().any(|note| note.once.is_some())
    }

    pub(crate) fn once(&self, index: usize) -> Option<&str> {
        self.note(index)?.once.as_deref()
    }

    pub(crate) fn op_id(&self, index: usize) -> Option<&str> {
        let note = self.note(index)?;
        note.once.as_deref().filter(|_| !note.is_id_private).or(note.label.as_deref())
    }

    fn of_pipeline(pipeline: &Pipeline) -> Self {
        let mut batch = Self::new();
        batch.ops.reserve(pipeline.len());
        batch.wire.open().reserve(pipeline.len() * 48);
        pipeline.cmd_iter().for_each(|command| _ = batch.push(command));
        if pipeline.is_transaction() {
            batch.group_from(0);
        }
        batch
    }

    fn of_command(command: &Cmd) -> Self {
        let mut batch = Self::new();
        batch.wire.open().reserve(128);
        batch.push(command);
        batch.is_lone_command = true;
        batch
    }
}

impl Wire {
    fn open(&mut self) -> &mut Vec<u8> {
        loop {
            match self {
                Self::Open(bytes) => return bytes,
                Self::Sealed(bytes) => *self = Self::Open(bytes.to_vec()),
            }
        }
    }

    pub(crate) fn seal(&mut self) -> &bytes::Bytes {
        loop {
            match self {
                Self::Sealed(bytes) => return bytes,
                Self::Open(bytes) => *self = Self::Sealed(std::mem::take(bytes).into()),
            }
        }
    }

    /// It copies, unless it is sealed.
    #[inline]
    pub(crate) fn slice(&self, range: Range<usize>) -> bytes::Bytes {
        match self {
            Self::Open(bytes) => bytes::Bytes::copy_from_slice(&bytes[range]),
            Self::Sealed(bytes) => bytes.slice(range),
        }
    }

    #[inline]
    fn as_slice(&self) -> &[u8] {
        match self {
            Self::Open(bytes) => bytes,
            Self::Sealed(bytes) => bytes,
        }
    }
}

impl Default for Wire {
    fn default() -> Self {
        Self::Open(Vec::new())
    }
}

impl fmt::Debug for Batch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Batch")
            .field("len", &self.len())
            .field("database", &self.database)
            .finish_non_exhaustive()
    }
}

macro_rules! batch_from {
    ($($source:ty => $convert:expr),* $(,)?) => {$(
        impl From<$source> for Batch {
            fn from(source: $source) -> Self {
                $convert(&source)
            }
        }
    )*};
}

batch_from! {
    Pipeline => Self::of_pipeline,
    &Pipeline => Self::of_pipeline,
    &mut Pipeline => Self::of_pipeline,
    Cmd => Self::of_command,
    &Cmd => Self::of_command,
    &mut Cmd => Self::of_command,
    &Batch => Self::clone,
}
