//! The server's `COMMAND` table: arity, write flags and key positions.

use std::sync::LazyLock;

use foldhash::{HashMap, HashSet};

use super::{Class, Nature};
use crate::resp::{Arguments, Reply, integer, uppercase};

/// Which of a write's keys it can change.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Written {
    #[default]
    All,
    First,
    AllButFirst,
}

/// Where a command's keys are.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Keys<'a> {
    Known(Vec<&'a [u8]>),
    /// They depend on the arguments, so only `COMMAND GETKEYS` can tell.
    Movable,
}

/// What the table says of one use of a command.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Traits {
    pub(crate) has_right_arity: bool,
    pub(crate) writes: bool,
    pub(crate) only_reads: bool,
    pub(crate) runs_in_scripts: bool,
    pub(crate) runs_in_blocks: bool,
    pub(crate) blocks: bool,
    pub(crate) is_from_module: bool,
}

impl Traits {
    /// For a server that gives no table. All but the usual reads count as writes, which is the safe side.
    pub(crate) fn assumed(arguments: &Arguments<'_>) -> Self {
        static READS: LazyLock<HashSet<&[u8]>> = LazyLock::new(|| {
            include_str!("reads.txt").split_whitespace().map(str::as_bytes).collect()
        });
        let mut buffer = [0; 48];
        let name = uppercase(arguments.get(0).unwrap_or_default(), &mut buffer);
        let only_reads = READS.contains(name);
        Self {
            has_right_arity: true,
            writes: !only_reads,
            only_reads,
            runs_in_scripts: true,
            runs_in_blocks: true,
            blocks: false,
            is_from_module: name.contains(&b'.'),
        }
    }
}

#[derive(Debug, Default)]
struct CommandSpec {
    arity: i64,
    writes: bool,
    only_reads: bool,
    runs_in_scripts: bool,
    runs_in_blocks: bool,
    blocks: bool,
    is_from_module: bool,
    needs_memory: bool,
    movable_keys: bool,
    first_key: i64,
    last_key: i64,
    step: i64,
    written: Written,
    subcommands: HashMap<Vec<u8>, CommandSpec>,
}

/// What one server says about its commands.
#[derive(Debug, Default)]
pub(crate) struct CommandTable {
    entries: HashMap<Vec<u8>, CommandSpec>,
}

impl CommandTable {
    pub(crate) fn parse(reply: Reply<'_>) -> Self {
        Self { entries: reply.elements().filter_map(parse_entry).collect() }
    }

    /// `None` unless the reply lists the basic commands. Some services answer COMMAND with an empty array.
    pub(crate) fn parse_if_any(reply: Reply<'_>) -> Option<Self> {
        let table = Self::parse(reply);
        let is_listed = |name: &str| table.entries.contains_key(name.as_bytes());
        ["GET", "SET", "PING"].into_iter().any(is_listed).then_some(table)
    }

    pub(crate) fn writes(&self, arguments: &Arguments<'_>) -> bool {
        self.entry(arguments).is_some_and(|entry| entry.writes)
    }

    /// Whether a full server refuses it. A script is refused only once it needs memory.
    pub(crate) fn needs_memory(&self, arguments: &Arguments<'_>) -> bool {
        self.entry(arguments).is_none_or(|entry| entry.needs_memory)
    }

    pub(crate) fn written(&self, arguments: &Arguments<'_>) -> Written {
        self.entry(arguments).map_or(Written::All, |entry| entry.written)
    }

    /// The error with which the server would refuse to queue this command in a MULTI.
    pub(crate) fn queue_error(&self, arguments: &Arguments<'_>) -> Option<&'static str> {
        match self.traits(arguments) {
            None => Some("ERR unknown command"),
            Some(traits) => (!traits.has_right_arity).then_some("ERR wrong number of arguments"),
        }
    }

    pub(crate) fn traits(&self, arguments: &Arguments<'_>) -> Option<Traits> {
        let &CommandSpec {
            arity,
            writes,
            only_reads,
            runs_in_scripts,
            runs_in_blocks,
            blocks,
            is_from_module,
            ..
        } = self.entry(arguments)?;
        let given = i64::try_from(arguments.len()).unwrap_or(i64::MAX);
        let has_right_arity = given == arity || (arity < 0 && given >= -arity);
        Some(Traits {
            has_right_arity,
            writes,
            only_reads,
            runs_in_scripts,
            runs_in_blocks,
            blocks,
            is_from_module,
        })
    }

    /// Goes through the command's keys without asking the server. Of a command whose keys move and
    /// that is not listed here, it may miss some.
    pub(crate) fn each_known_key<'a>(
        &self,
        arguments: &Arguments<'a>,
        mut visit: impl FnMut(&'a [u8]),
    ) {
        let Some(entry) = self.entry(arguments) else { return };
        entry.fixed_keys(arguments).for_each(&mut visit);
        if !entry.movable_keys {
            return;
        }
        let after = |word: &str| {
            let place = arguments
                .clone()
                .skip(1)
                .position(|other| other.eq_ignore_ascii_case(word.as_bytes()));
            place.map_or(arguments.len(), |place| place + 2)
        };
        let count_at = |place| {
            arguments
                .get(place)
                .and_then(integer)
                .and_then(|count| usize::try_from(count).ok())
                .unwrap_or(0)
        };
        let (first, count, step) =
            match uppercase(arguments.get(0).unwrap_or_default(), &mut [0; 48]) {
                b"ZUNION" | b"ZINTER" | b"ZDIFF" | b"ZINTERCARD" | b"SINTERCARD" | b"LMPOP"
                | b"ZMPOP" => (2, count_at(1), 1),
                b"MSETEX" => (2, count_at(1), 2),
                b"XREAD" | b"XREADGROUP" => {
                    (after("STREAMS"), arguments.len().saturating_sub(after("STREAMS")) / 2, 1)
                }
                b"SORT" | b"GEORADIUS" | b"GEORADIUSBYMEMBER" => {
                    (after("STORE").min(after("STOREDIST")), 1, 1)
                }
                b"ZUNIONSTORE" | b"ZINTERSTORE" | b"ZDIFFSTORE" | b"BLMPOP" | b"BZMPOP" => {
                    (3, count_at(2), 1)
                }
                _ => return script_keys(arguments).into_iter().flatten().for_each(visit),
            };
        arguments.clone().skip(first).step_by(step).take(count).for_each(visit);
    }

    /// Always false before Redis 7, whose table lists no subcommands.
    pub(crate) fn has_subcommand(&self, arguments: &Arguments<'_>) -> bool {
        let parent =
            self.entries.get(uppercase(arguments.get(0).unwrap_or_default(), &mut [0; 48]));
        parent.is_some_and(|parent| !parent.subcommands.is_empty())
            && self.entry(arguments).is_some()
    }

    pub(crate) fn has_movable_keys(&self, arguments: &Arguments<'_>) -> bool {
        self.entry(arguments).is_some_and(|entry| entry.movable_keys)
            && script_keys(arguments).is_none()
    }

    pub(crate) fn keys<'a>(&self, arguments: &Arguments<'a>) -> Keys<'a> {
        let Some(entry) = self.entry(arguments) else { return Keys::Known(Vec::new()) };
        if !entry.movable_keys {
            return Keys::Known(entry.fixed_keys(arguments).collect());
        }
        // Scripts are common enough to spare them a round trip.
        script_keys(arguments).map_or(Keys::Movable, |keys| Keys::Known(keys.collect()))
    }

    /// The first key, where it can be told without asking the server. `Err` if it cannot.
    pub(crate) fn first_key<'a>(&self, arguments: &Arguments<'a>) -> Result<Option<&'a [u8]>, ()> {
        let Some(entry) = self.entry(arguments) else { return Ok(None) };
        match entry.fixed_keys(arguments).next() {
            None if entry.movable_keys => {
                script_keys(arguments).map(|mut keys| keys.next()).ok_or(())
            }
            key => Ok(key),
        }
    }

    fn entry(&self, arguments: &Arguments<'_>) -> Option<&CommandSpec> {
        let mut words = arguments.clone();
        let entry = self.entries.get(uppercase(words.next()?, &mut [0; 48]))?;
        match words.next() {
            Some(word) if !entry.subcommands.is_empty() => {
                entry.subcommands.get(uppercase(word, &mut [0; 48]))
            }
            _ => Some(entry),
        }
    }
}

impl CommandSpec {
    fn fixed_keys<'a>(
        &self,
        arguments: &Arguments<'a>,
    ) -> impl Iterator<Item = &'a [u8]> + use<'a> {
        let len = i64::try_from(arguments.len()).unwrap_or(i64::MAX);
        let last = if self.last_key < 0 { len + self.last_key } else { self.last_key };
        let end = if self.first_key > 0 { last.saturating_add(1) } else { 0 };
        let size = |number: i64| usize::try_from(number).unwrap_or(0);
        arguments.clone().take(size(end)).skip(size(self.first_key)).step_by(size(self.step).max(1))
    }
}

pub(super) fn script_keys<'a>(
    arguments: &Arguments<'a>,
) -> Option<impl Iterator<Item = &'a [u8]> + use<'a>> {
    if Class::of(arguments.clone()).nature != Nature::Script {
        return None;
    }
    let count = arguments.get(2).and_then(integer).and_then(|count| usize::try_from(count).ok());
    Some(arguments.clone().skip(3).take(count.unwrap_or(0)))
}

fn parse_entry(reply: Reply<'_>) -> Option<(Vec<u8>, CommandSpec)> {
    let fields: Vec<_> = reply.elements().collect();
    let name = fields.first()?.as_bytes()?.rsplit(|&byte| byte == b'|').next()?;
    let flags = *fields.get(2)?;
    let number = |index: usize| fields.get(index)?.as_int();
    let list = |index: usize| fields.get(index).into_iter().flat_map(|field| field.elements());
    let read_only: Vec<bool> =
        list(8).map(|spec| spec.field("flags").is_some_and(|flags| has(flags, "RO"))).collect();
    let written = match read_only.as_slice() {
        [false, rest @ ..] if !rest.is_empty() && !rest.contains(&false) => Written::First,
        [true, _, ..] => Written::AllButFirst,
        _ => Written::All,
    };
    let entry = CommandSpec {
        arity: number(1)?.max(-i64::MAX),
        writes: has(flags, "write"),
        only_reads: has(flags, "readonly"),
        runs_in_scripts: !has(flags, "noscript"),
        runs_in_blocks: !has(flags, "no_multi"),
        blocks: has(flags, "blocking"),
        needs_memory: has(flags, "denyoom"),
        is_from_module: has(flags, "module") || name.contains(&b'.'),
        movable_keys: has(flags, "movablekeys"),
        first_key: number(3)?,
        last_key: number(4)?,
        step: number(5)?,
        written,
        subcommands: list(9).filter_map(parse_entry).collect(),
    };
    Some((name.to_ascii_uppercase(), entry))
}

fn has(flags: Reply<'_>, flag: &str) -> bool {
    flags.elements().any(|element| element.as_bytes() == Some(flag.as_bytes()))
}
