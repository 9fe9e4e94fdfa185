//! One command or MULTI block, and the way in which it may travel.

use std::time::Duration;

use bytes::Bytes;

use super::{Rules, own_keys, short_cut};
use crate::connection::lock;
use crate::resp::{Arguments, Frames, integer, uppercase};
use crate::topology::slot_of;
use crate::verdict::{
    Class, Error, Nature, Rule, Traits, block_time, is_read_only, script_refusal,
};

#[derive(Clone, Debug, PartialEq)]
pub(super) enum SendMode {
    /// Inside a call, which applies it once.
    Guarded,
    /// Bare, and again after a cut. Before a write of its caller it goes inside that write's call if it
    /// `fits_script`, since a second reading would see the write.
    Read { fits_script: bool },
    /// It changes the connection, so it goes alone. It is safe to repeat.
    State,
    /// Bare and alone, and never again.
    Unguarded,
    /// It is not sent. These are its replies.
    Answered(Bytes),
    /// It may have applied, and nothing can tell any more.
    Lost(ComparableError),
    /// It is not to be sent after all.
    Withdrawn(ComparableError),
}

#[derive(Clone, Debug)]
pub(super) struct ComparableError(pub(super) Error);

impl PartialEq for ComparableError {
    fn eq(&self, other: &Self) -> bool {
        self.0.is_like(&other.0)
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Item<T> {
    /// The submitter's name for it.
    pub(super) tag: T,
    /// Order is kept between the items of one caller.
    pub(super) caller: u64,
    /// Its commands, without MULTI and EXEC.
    pub(super) wire: Bytes,
    /// The same with every script as EVAL, if it has scripts.
    pub(super) with_sources: Option<Bytes>,
    /// The number of commands, if it is a block.
    pub(super) block: Option<usize>,
    pub(super) way: SendMode,
    pub(crate) slot: u16,
    /// On a Cluster, whether a key of its own chose the slot.
    pub(super) has_slot: bool,
    pub(super) spans_slots: bool,
    /// How long it may block on the server.
    pub(super) block_time: Duration,
    /// Its commands are all [simple](short_cut::is_simple).
    pub(super) is_simple: bool,
    /// Its caller has sent nothing else that lacks a reply, and can deal with a NOSCRIPT.
    pub(super) is_lone: bool,
    pub(super) has_asked_for_source: bool,
    /// It is guarded [by a MULTI](super::multi), and not by the script. If that fails, it goes in the script
    /// if it `fits_script`, and it no longer `may_use_multi`.
    pub(super) in_multi: bool,
    pub(super) fits_script: bool,
    pub(super) may_use_multi: bool,
    /// A call ends after it, because it can take much time or memory.
    pub(super) ends_call: bool,
    /// It is a read that has joined the call of a write.
    pub(super) is_read_in_call: bool,
    /// A block that must commit only under the connection's WATCH.
    pub(super) is_watched: bool,
    /// On a Cluster that is hidden, the keys of that WATCH.
    pub(super) watched_keys: Box<[Bytes]>,
    /// Its call's answer, which came while the call of another slot was being refused.
    pub(super) early_answer: Option<Bytes>,
    /// It takes the place of an EXEC or DISCARD, so the connection's WATCH must end with it.
    pub(super) unwatches: bool,
    /// It is an empty call before a WATCH, which may follow it at once.
    pub(super) prepares_watch: bool,
    /// The caller is following an ASK.
    pub(super) is_asking: bool,
    /// The caller has sent CLIENT CACHING YES or NO for it. That holds only for the very next command.
    pub(super) caching: Option<bool>,
    /// It is a WAIT or WAITAOF.
    pub(super) is_wait: bool,
    /// It asks about a call that another session left in doubt, so it must follow redirects.
    pub(super) settles: bool,
    /// The server can answer other connections while it runs, as with a module's search.
    pub(super) runs_in_background: bool,
    /// It is a step of a guarded pop, which deals with a cut by itself.
    pub(super) is_pop_step: bool,
    pub(super) attempts: u32,
}

impl<T> Item<T> {
    /// `wire` holds one command, or with `block` that many.
    pub(crate) fn new(
        tag: T,
        caller: u64,
        wire: Bytes,
        block: Option<usize>,
        rules: &Rules,
    ) -> Self {
        let mut item = Self::with_way(tag, caller, wire, SendMode::Read { fits_script: true });
        item.block = block;
        item.is_simple = block != Some(0);
        let (wire, mut with_sources, mut slots) = (item.wire.clone(), None::<Vec<u8>>, Slots::None);
        let mut offset = 0;
        for command in split(&wire, block) {
            let arguments = Arguments::new(command);
            let (class, traits) = (Class::of(arguments.clone()), rules.traits(&arguments));
            let nature = match traits {
                Some(traits) if blocks_by_flag(&arguments, traits) => Nature::Blocking,
                _ => class.nature,
            };
            let resolved = match nature {
                Nature::Script | Nature::Scripting => source_of(&arguments, block.is_some(), rules),
                _ => None,
            };
            let sent = resolved.as_deref().map_or(arguments.clone(), Arguments::new);
            item.way = together(item.way, way_of(&sent, nature, traits, rules));
            item.is_simple = item.is_simple && short_cut::is_simple(&arguments);
            item.ends_call |= nature == Nature::Script || Class::can_balloon(arguments.clone());
            item.runs_in_background |= traits.is_none_or(|traits| traits.is_from_module)
                || (item.way == SendMode::Unguarded && is_flush(&arguments));
            if nature == Nature::Blocking && block.is_none() {
                item.is_wait = class.rule == Rule::Acknowledged;
                item.block_time = match class.nature {
                    Nature::Blocking => block_time(arguments.clone()),
                    // Nothing tells which of its arguments is the timeout.
                    _ => Duration::MAX,
                };
            }
            if rules.is_cluster {
                each_key(&arguments, rules, |key| slots = slots.and(slot_of(key)));
            }
            if resolved.is_some() || with_sources.is_some() {
                let so_far = with_sources.get_or_insert_with(|| wire[..offset].to_vec());
                so_far.extend_from_slice(resolved.as_deref().unwrap_or(command));
            }
            offset += command.len();
        }
        // Only outside a call can the session's keys be taken out of the reply.
        if block.is_none() && !item.may_write() && own_keys::lists_keys(&Arguments::new(&wire)) {
            item.way = SendMode::Read { fits_script: false };
        }
        item.with_sources = with_sources.map(Bytes::from);
        item.has_slot = !matches!(slots, Slots::None);
        match slots {
            Slots::One(slot) => item.slot = slot,
            // Only the server can refuse it in its own words.
            Slots::Several(slot) => {
                item.slot = slot;
                item.spans_slots = true;
                item.send_unguarded();
            }
            Slots::None => {}
        }
        item
    }

    pub(super) fn with_way(tag: T, caller: u64, wire: Bytes, way: SendMode) -> Self {
        Self {
            tag,
            caller,
            wire,
            with_sources: None,
            block: None,
            way,
            slot: 0,
            has_slot: false,
            spans_slots: false,
            block_time: Duration::ZERO,
            is_simple: false,
            is_lone: false,
            has_asked_for_source: false,
            in_multi: false,
            fits_script: false,
            may_use_multi: true,
            ends_call: false,
            is_read_in_call: false,
            is_watched: false,
            watched_keys: Box::default(),
            early_answer: None,
            unwatches: false,
            prepares_watch: false,
            is_asking: false,
            caching: None,
            is_wait: false,
            settles: false,
            runs_in_background: false,
            is_pop_step: false,
            attempts: 0,
        }
    }

    /// Its commands as a script runs them.
    pub(super) fn commands(&self) -> impl Iterator<Item = Arguments<'_>> + Clone {
        split(self.with_sources.as_ref().unwrap_or(&self.wire), self.block).map(Arguments::new)
    }

    pub(super) fn is_lone_script(&self) -> bool {
        self.block.is_none() && self.with_sources.is_some()
    }

    /// Whether it is one script, whose errors can look like the server's own.
    pub(super) fn is_script(&self) -> bool {
        self.block.is_none() && Class::of(Arguments::new(&self.wire)).nature == Nature::Script
    }

    /// It goes as it is, and never again. A read that had joined a call is a plain read again.
    pub(super) fn send_unguarded(&mut self) {
        self.way = match std::mem::take(&mut self.is_read_in_call) {
            true => SendMode::Read { fits_script: false },
            false => SendMode::Unguarded,
        };
        self.in_multi = false;
        self.may_use_multi = false;
    }

    /// Whether a server that takes no writes may still run it, as with PUBLISH and many scripts.
    pub(super) fn may_run_without_writing(&self, rules: &Rules) -> bool {
        let can_run = |command: Arguments<'_>| {
            let name = command.get(0).unwrap_or_default();
            Class::of(command.clone()).nature == Nature::Script
                || name.to_ascii_uppercase().ends_with(b"PUBLISH")
                || !writes_data(&command, rules)
        };
        !self.is_watched && !self.prepares_watch && self.commands().all(can_run)
    }

    pub(super) fn may_write(&self) -> bool {
        matches!(self.way, SendMode::Guarded | SendMode::Unguarded)
    }

    /// Whether it can change data. Administration cannot, nor can a read that has joined a call.
    pub(super) fn writes_data(&self, rules: &Rules) -> bool {
        match self.way {
            SendMode::Guarded => !self.is_read_in_call,
            SendMode::Unguarded if self.is_pop_wait() => false,
            SendMode::Unguarded => self.commands().any(|command| writes_data(&command, rules)),
            _ => false,
        }
    }

    pub(super) fn is_pop_wait(&self) -> bool {
        self.is_pop_step && !self.block_time.is_zero()
    }

    /// Whether its replies confirm writes, so that the replicas must have those.
    pub(super) fn needs_replicas(&self, rules: &Rules) -> bool {
        self.settles || self.writes_data(rules)
    }

    /// Why a write goes outside a call.
    pub(super) fn why_unguarded(&self, rules: &Rules) -> &'static str {
        if !self.block_time.is_zero() {
            return "a blocking command could not be split into steps that lose nothing";
        }
        let reason = |command: Arguments<'_>| {
            let nature = Class::of(command.clone()).nature;
            let is_unseen =
                command.get(0).is_some_and(|name| name.eq_ignore_ascii_case(b"EVALSHA"));
            match script_refusal(command.clone(), nature) {
                None if is_unseen => {
                    Some("a script was called by its digest, and its source is not known")
                }
                None if rules.traits(&command).is_none() => {
                    Some("the server's table lacks a command")
                }
                reason => reason,
            }
        };
        self.commands().find_map(reason).unwrap_or("a session's script cannot hold a command")
    }
}

pub(crate) fn writes_data(command: &Arguments<'_>, rules: &Rules) -> bool {
    let name = command.get(0).unwrap_or_default();
    match Class::of(command.clone()).nature {
        Nature::Script => !is_read_only(command),
        _ if name.eq_ignore_ascii_case(b"PUBLISH") || name.eq_ignore_ascii_case(b"SPUBLISH") => {
            true
        }
        _ => moves_cursor(command) || rules.traits(command).is_none_or(|traits| traits.writes),
    }
}

/// A script's command with its source, if that is known.
fn source_of(command: &Arguments<'_>, is_in_block: bool, rules: &Rules) -> Option<Vec<u8>> {
    let mut scripts = lock(&rules.scripts);
    // A script that has run only inside calls is not in the server's cache. Alone, its NOSCRIPT makes the
    // client load it. In a block, the other commands would apply without it.
    let read_only = scripts.resolve_read_only(command.clone()).filter(|_| is_in_block);
    read_only.or_else(|| scripts.resolve(command.clone()))
}

/// XREAD and XREADGROUP have the flag, and block only with their BLOCK option.
fn blocks_by_flag(command: &Arguments<'_>, traits: Traits) -> bool {
    traits.blocks
        && !matches!(
            uppercase(command.get(0).unwrap_or_default(), &mut [0; 48]),
            b"XREAD" | b"XREADGROUP"
        )
}

pub(super) fn is_flush(command: &Arguments<'_>) -> bool {
    matches!(
        uppercase(command.get(0).unwrap_or_default(), &mut [0; 48]),
        b"FLUSHDB" | b"FLUSHALL" | b"SWAPDB"
    )
}

/// The server flags it as read-only, but a second reading would skip a page.
fn moves_cursor(command: &Arguments<'_>) -> bool {
    uppercase(command.get(0).unwrap_or_default(), &mut [0; 48]).ends_with(b"FT.CURSOR")
}

/// Whether a blocking command may simply wait again. An XREAD from `$` would miss what came meanwhile.
fn can_wait_again(command: &Arguments<'_>) -> bool {
    match uppercase(command.get(0).unwrap_or_default(), &mut [0; 48]) {
        b"WAIT" | b"WAITAOF" => true,
        b"XREAD" => !command.clone().any(|word| word == b"$" || word == b"+"),
        _ => false,
    }
}

/// One command is not searched for its end.
fn split(wire: &[u8], block: Option<usize>) -> impl Iterator<Item = &[u8]> + Clone {
    let (one, many) = if block.is_some() { (None, wire) } else { (Some(wire), &[][..]) };
    one.into_iter().chain(Frames::new(many).map(crate::resp::Reply::raw))
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Slots {
    None,
    One(u16),
    Several(u16),
}

impl Slots {
    pub(super) fn and(self, slot: u16) -> Self {
        match self {
            Self::None => Self::One(slot),
            Self::One(first) if first != slot => Self::Several(first),
            known => known,
        }
    }
}

/// The way of a block with both.
fn together(one: SendMode, other: SendMode) -> SendMode {
    match (one, other) {
        (SendMode::Read { fits_script: one }, SendMode::Read { fits_script }) => {
            SendMode::Read { fits_script: one && fits_script }
        }
        (
            SendMode::Guarded | SendMode::Read { fits_script: true },
            SendMode::Guarded | SendMode::Read { fits_script: true },
        ) => SendMode::Guarded,
        _ => SendMode::Unguarded,
    }
}

fn way_of(
    arguments: &Arguments<'_>,
    nature: Nature,
    traits: Option<Traits>,
    rules: &Rules,
) -> SendMode {
    let fits_script =
        || nature != Nature::Refused && script_refusal(arguments.clone(), nature).is_none();
    // On a Cluster, only the table can tell in which slot a call's key must be.
    let can_guard = rules.guards_writes && !(rules.is_cluster && rules.table().is_none());
    let write =
        |fits: bool| if fits && can_guard { SendMode::Guarded } else { SendMode::Unguarded };
    let Some(traits) = traits else { return SendMode::Unguarded };
    let mut buffer = [0; 48];
    match nature {
        _ if !traits.has_right_arity => SendMode::Read { fits_script: false },
        Nature::Script if is_read_only(arguments) => SendMode::Read { fits_script: false },
        // A script that is still named by its SHA-1 is one whose source is not known.
        Nature::Script => write(arguments.get(0) == Some(b"EVAL") && fits_script()),
        Nature::Blocking if can_wait_again(arguments) => SendMode::Read { fits_script: false },
        Nature::Blocking | Nature::Refused => SendMode::Unguarded,
        _ if traits.is_from_module && moves_cursor(arguments) => SendMode::Unguarded,
        _ if traits.only_reads && !traits.writes => SendMode::Read {
            fits_script: traits.runs_in_scripts
                && fits_script()
                && !has_wide_fields(arguments)
                && !is_ranking(arguments),
        },
        _ => match uppercase(arguments.get(0).unwrap_or_default(), &mut buffer) {
            b"PUBLISH" | b"SPUBLISH" => write(fits_script()),
            b"PING" | b"ECHO" | b"TIME" => SendMode::Read { fits_script: true },
            name if is_question(name, arguments) => SendMode::Read { fits_script: false },
            _ => write(
                traits.writes
                    && traits.runs_in_scripts
                    && fits_script()
                    && !has_wide_fields(arguments),
            ),
        },
    }
}

/// Commands without keys that do no harm when they run twice.
fn is_question(name: &[u8], arguments: &Arguments<'_>) -> bool {
    matches!(
        (name, uppercase(arguments.get(1).unwrap_or_default(), &mut [0; 48])),
        (b"INFO" | b"COMMAND" | b"ROLE" | b"LASTSAVE" | b"PUBSUB", _)
            | (b"SCRIPT", b"LOAD" | b"EXISTS")
            | (b"CONFIG" | b"SLOWLOG", b"GET")
            | (b"CLIENT", b"ID" | b"GETNAME" | b"INFO" | b"LIST")
            | (b"CLUSTER", b"SLOTS" | b"SHARDS" | b"NODES" | b"INFO" | b"KEYSLOT")
    )
}

/// In RESP3 its reply is a map in the order of rank, which Lua would shuffle.
fn is_ranking(arguments: &Arguments<'_>) -> bool {
    arguments.get(0).is_some_and(|name| name.eq_ignore_ascii_case(b"VSIM"))
}

/// Whether BITFIELD can answer with a number that Lua would round.
fn has_wide_fields(arguments: &Arguments<'_>) -> bool {
    let is_wide = |word: &[u8]| matches!(word, [b'i' | b'I' | b'u' | b'U', bits @ ..] if integer(bits).is_some_and(|bits| bits > 53));
    arguments
        .get(0)
        .is_some_and(|name| name.len() >= 8 && name[..8].eq_ignore_ascii_case(b"BITFIELD"))
        && arguments.clone().skip(2).any(is_wide)
}

pub(crate) fn each_key<'a>(arguments: &Arguments<'a>, rules: &Rules, visit: impl FnMut(&'a [u8])) {
    if let Some(table) = rules.table() {
        table.each_known_key(arguments, visit);
    }
}
