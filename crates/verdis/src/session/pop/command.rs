//! A blocking pop: its parts, the commands that stand in for it, and its reply.

use std::time::Duration;

use bytes::Bytes;

use crate::connection::Request;
use crate::receipt::millis;
use crate::resp::{Arguments, Reply, encode_header, encode_string, integer, uppercase};
use crate::session::key::Mark;
use crate::session::shape;

const SCRIPT: &str = include_str!("pop.lua");
/// Lua passes no more than about 8,000 values to one function.
const MAX_WORDS: usize = 4000;
/// The server refuses a timeout that would overflow its clock.
const MAX_SECONDS: f64 = 1e12;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    List,
    /// From the first key to this end of the second.
    Move(&'static str),
    SortedSet,
    Stream,
}

#[derive(Clone, Debug)]
pub(crate) struct Pop {
    wire: Bytes,
    kind: Kind,
    /// LEFT, RIGHT, MIN or MAX.
    side: &'static str,
    /// Its sources in the order of priority, and then a move's destination.
    keys: Vec<Bytes>,
    /// Set for BLMPOP and BZMPOP, whose replies hold a list.
    count: Option<i64>,
    /// For a stream, the words of the same read without BLOCK.
    read: Vec<Bytes>,
    /// `None` is for ever.
    pub(in crate::session) timeout: Option<Duration>,
}

/// The held list, while it may have an element or get one.
#[derive(Clone, Debug)]
pub(in crate::session) struct Held {
    /// The place among the pop's keys of the list that the element is from.
    pub(in crate::session) origin: usize,
    /// Its BLMOVE had no reply, and may still be waiting.
    pub(in crate::session) is_open: bool,
}

/// How far a pop has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::session) enum Stage {
    /// Nothing has shown yet that the login has the rights for it.
    New,
    First,
    Waited,
}

/// The answer to a take.
pub(in crate::session) struct Take<'a> {
    pub(in crate::session) may_hold: bool,
    pub(in crate::session) taken: Option<Taken>,
    /// For a stream that had nothing, the last id of each key.
    pub(in crate::session) last_ids: Option<Reply<'a>>,
}

#[derive(Clone, Debug)]
pub(in crate::session) struct Taken {
    /// The place of its key.
    pub(in crate::session) source: usize,
    /// The reply of the command that took it.
    pub(super) reply: Bytes,
    pub(in crate::session) has_more: bool,
    /// The call that took it.
    pub(in crate::session) call: Option<Mark>,
}

impl Take<'_> {
    pub(in crate::session) fn parse<'a>(frame: &'a Bytes, pop: &Pop) -> Option<Take<'a>> {
        let mut parts = Reply::new(frame).elements();
        let may_hold = parts.next()?.as_int()? == 1;
        let source = usize::try_from(parts.next()?.as_int()?).ok()?.checked_sub(1);
        let Some(source) = source else {
            return Some(Take { may_hold, taken: None, last_ids: parts.next() });
        };
        let reply = frame.slice_ref(parts.next().filter(|_| source < pop.keys.len())?.raw());
        let has_more = parts.next()?.as_int()? == 1;
        Some(Take {
            may_hold,
            taken: Some(Taken { source, reply, has_more, call: None }),
            last_ids: None,
        })
    }
}

impl Pop {
    /// `None` for any other command, and for arguments that the server should judge.
    pub(crate) fn parse(wire: &Bytes) -> Option<Self> {
        let mut words = Arguments::new(wire);
        let mut buffer = [0; 48];
        let name = uppercase(words.next().filter(|_| words.len() < MAX_WORDS)?, &mut buffer);
        let words: Vec<_> = words.collect();
        let (kind, side, keys, count, timeout) = match (name, &words[..]) {
            (b"BLPOP", [keys @ .., time]) => (Kind::List, "LEFT", keys, None, time),
            (b"BRPOP", [keys @ .., time]) => (Kind::List, "RIGHT", keys, None, time),
            (b"BZPOPMIN", [keys @ .., time]) => (Kind::SortedSet, "MIN", keys, None, time),
            (b"BZPOPMAX", [keys @ .., time]) => (Kind::SortedSet, "MAX", keys, None, time),
            (b"BRPOPLPUSH", [_, _, time]) => (Kind::Move("LEFT"), "RIGHT", &words[..2], None, time),
            (b"BLMOVE", [_, _, from, to, time]) => {
                let kind = Kind::Move(one_of(to, ["LEFT", "RIGHT"])?);
                (kind, one_of(from, ["LEFT", "RIGHT"])?, &words[..2], None, time)
            }
            (b"BLMPOP" | b"BZMPOP", [time, key_count, rest @ ..]) => {
                let (keys, rest) = rest.split_at_checked(positive(key_count)?.try_into().ok()?)?;
                let (kind, sides) = match name {
                    b"BLMPOP" => (Kind::List, ["LEFT", "RIGHT"]),
                    _ => (Kind::SortedSet, ["MIN", "MAX"]),
                };
                let count = match rest {
                    [_] => 1,
                    [_, word, count] if word.eq_ignore_ascii_case(b"COUNT") => positive(count)?,
                    _ => return None,
                };
                (kind, one_of(rest[0], sides)?, keys, Some(count), time)
            }
            (b"XREADGROUP", _) => return Self::of_group(wire, &words),
            _ => return None,
        };
        let seconds = str::from_utf8(timeout).ok()?.parse::<f64>().ok();
        let seconds = seconds.filter(|seconds| (0.0..MAX_SECONDS).contains(seconds))?;
        (!keys.is_empty()).then(|| Self {
            wire: wire.clone(),
            kind,
            side,
            keys: keys.iter().map(|key| wire.slice_ref(key)).collect(),
            count,
            read: Vec::new(),
            timeout: (seconds > 0.0).then(|| Duration::from_secs_f64(seconds)),
        })
    }

    fn of_group(wire: &Bytes, words: &[&[u8]]) -> Option<Self> {
        let (mut read, mut rest, mut block) = (Vec::new(), words, None);
        let streams = loop {
            let len = match uppercase(rest.first()?, &mut [0; 48]) {
                b"STREAMS" => break &rest[1..],
                b"BLOCK" => {
                    block = Some(u32::try_from(integer(rest.get(1)?)?).ok()?);
                    rest = &rest[2..];
                    continue;
                }
                b"GROUP" => 3,
                b"COUNT" | b"CLAIM" => 2,
                b"NOACK" => 1,
                _ => return None,
            };
            let (option, after) = rest.split_at_checked(len)?;
            read.extend(option);
            rest = after;
        };
        let keys = &streams[..streams.len() / 2];
        let own = |word: &&[u8]| wire.slice_ref(word);
        (!keys.is_empty() && streams.len() % 2 == 0).then_some(())?;
        Some(Self {
            wire: wire.clone(),
            kind: Kind::Stream,
            side: "",
            keys: keys.iter().map(own).collect(),
            count: None,
            read: read.iter().chain(rest).map(own).collect(),
            timeout: Some(Duration::from_millis(block?.into())).filter(|time| !time.is_zero()),
        })
    }

    pub(crate) fn wire(&self) -> &Bytes {
        &self.wire
    }

    pub(in crate::session) fn name(&self) -> &[u8] {
        Arguments::new(&self.wire).get(0).unwrap_or_default()
    }

    pub(in crate::session) fn keys(&self) -> &[Bytes] {
        &self.keys
    }

    /// The keys that it takes from.
    pub(crate) fn sources(&self) -> &[Bytes] {
        if matches!(self.kind, Kind::Move(_)) { &self.keys[..1] } else { &self.keys }
    }

    /// Whether it takes from only one of its keys, so that they can be tried one by one.
    pub(in crate::session) fn can_split(&self) -> bool {
        matches!(self.kind, Kind::List | Kind::SortedSet)
    }

    /// The same pop on only this key.
    pub(in crate::session) fn narrow_to(&mut self, key: Bytes) {
        self.keys = vec![key];
    }

    /// A move's element must never be outside its two lists, since its queue counts on finding it there.
    pub(in crate::session) fn may_hold(&self) -> bool {
        self.kind == Kind::List
    }

    /// Whether a command can wait for all its keys without taking anything.
    pub(in crate::session) fn can_peek(&self) -> bool {
        matches!(self.kind, Kind::Move(_) | Kind::Stream)
    }

    pub(in crate::session) fn is_on_streams(&self) -> bool {
        self.kind == Kind::Stream
    }

    /// The command that tells how many elements one of its keys has.
    pub(in crate::session) fn length_command(&self) -> &'static str {
        if self.kind == Kind::SortedSet { "ZCARD" } else { "LLEN" }
    }

    /// A call of the script that empties the held list, and then pops.
    pub(in crate::session) fn take(
        &self,
        (held_key, held): (&[u8], Option<&Held>),
        lifetime: Duration,
        stage: Stage,
    ) -> Bytes {
        let lifetime = held.filter(|held| held.is_open).map(|_| lifetime);
        let mut rest = vec![match stage {
            Stage::New => &b"new"[..],
            Stage::First => b"first",
            Stage::Waited => b"waited",
        }];
        match self.kind {
            Kind::Stream => rest.extend(self.read.iter().map(|word| &word[..])),
            _ if stage == Stage::New => rest.extend(Arguments::new(&self.wire).skip(1)),
            _ => {}
        }
        self.script_call("verdis-pop", (held_key, &self.keys), (held, lifetime), &rest)
    }

    /// A call of the script that returns what was `taken`, or else what is `held`. It does so only once.
    pub(super) fn put_back(
        &self,
        (held_key, held): (&[u8], Option<&Held>),
        taken: Option<&Taken>,
        lifetime: Duration,
    ) -> Bytes {
        let Some(taken) = taken else {
            return self.script_call(
                "verdis-put-back",
                (held_key, &self.keys),
                (held, Some(lifetime)),
                &[],
            );
        };
        let reply = Reply::new(&taken.reply);
        let elements =
            reply.as_bytes().into_iter().chain(reply.elements().filter_map(Reply::as_bytes));
        let keys = if self.kind == Kind::List || self.kind == Kind::SortedSet {
            &self.keys[taken.source..=taken.source]
        } else {
            &self.keys
        };
        let elements: Vec<_> = elements.collect();
        self.script_call("verdis-put-back", (held_key, keys), (None, Some(lifetime)), &elements)
    }

    fn script_call(
        &self,
        mode: &str,
        (held_key, keys): (&[u8], &[Bytes]),
        (held, lifetime): (Option<&Held>, Option<Duration>),
        rest: &[&[u8]],
    ) -> Bytes {
        let (kind, count) = match self.kind {
            Kind::List => ("list", self.count.map(|count| count.to_string())),
            Kind::SortedSet => ("zset", self.count.map(|count| count.to_string())),
            Kind::Move(to) => ("move", Some(to.to_owned())),
            Kind::Stream => ("stream", Some(self.read.len().to_string())),
        };
        // While a slot migrates, a script that names a missing key is refused.
        let own_key = (held.is_some() || lifetime.is_some()).then_some(held_key);
        let key_count = (keys.len() + own_key.iter().len()).to_string();
        let origin = held.map(|held| (held.origin + 1).to_string()).unwrap_or_default();
        let lifetime = lifetime.map(|time| millis(time).to_string()).unwrap_or_default();
        let count = count.unwrap_or_default();
        let mut words = vec![b"EVAL", SCRIPT.as_bytes(), key_count.as_bytes()];
        words.extend(keys.iter().map(|key| &key[..]).chain(own_key));
        words.extend([mode.as_bytes(), self.name(), held_key]);
        words.extend([&origin, &lifetime, kind, self.side, &count].map(str::as_bytes));
        words.extend(rest);
        Request::of(words).wire.into()
    }

    /// Waits for an element of the key at `origin`, and moves it to the held list.
    pub(in crate::session) fn hold(&self, origin: usize, held_key: &[u8], time: Duration) -> Bytes {
        let (side, time) = (self.side.as_bytes(), seconds(time));
        Request::of([b"BLMOVE", &self.keys[origin][..], held_key, side, b"LEFT", time.as_bytes()])
            .wire
            .into()
    }

    /// Only waits. Nothing ever pushes to an unused held list.
    pub(in crate::session) fn sleep(held_key: &[u8], time: Duration) -> Bytes {
        Request::of([b"BLPOP", held_key, seconds(time).as_bytes()]).wire.into()
    }

    /// Waits for an element and leaves it where it is. For streams, that is an entry after one of these ids.
    pub(in crate::session) fn peek(&self, last_ids: &[Bytes], time: Duration) -> Bytes {
        if self.kind != Kind::Stream {
            let (key, side, time) = (&self.keys[0][..], self.side.as_bytes(), seconds(time));
            return Request::of([b"BLMOVE", key, key, side, side, time.as_bytes()]).wire.into();
        }
        let time = millis(time).max(1).to_string();
        let mut words = vec![&b"XREAD"[..], b"COUNT", b"1", b"BLOCK", time.as_bytes(), b"STREAMS"];
        words.extend(self.keys.iter().chain(last_ids).map(|word| &word[..]));
        Request::of(words).wire.into()
    }

    /// Whether it can get entries without any being added, as when those of another consumer have been idle.
    pub(in crate::session) fn claims(&self) -> bool {
        self.read.iter().any(|word| word.eq_ignore_ascii_case(b"CLAIM"))
    }

    /// The reply that the server would have given.
    pub(in crate::session) fn reply(&self, taken: Option<&Taken>, is_resp3: bool) -> Vec<u8> {
        let Some(taken) = taken else {
            return if is_resp3 { b"_\r\n".into() } else { b"*-1\r\n".into() };
        };
        let (reply, mut out) =
            (Reply::new(&taken.reply), Vec::with_capacity(taken.reply.len() + 64));
        if matches!(self.kind, Kind::List | Kind::SortedSet) {
            let is_flat = self.kind == Kind::SortedSet && self.count.is_none();
            encode_header(&mut out, b'*', if is_flat { 3 } else { 2 });
            encode_string(&mut out, &self.keys[taken.source]);
        }
        match self.kind {
            Kind::Stream if is_resp3 => shape::streams_as_map(reply, &mut out),
            Kind::SortedSet => {
                if self.count.is_some() {
                    encode_header(&mut out, b'*', reply.elements().count() / 2);
                }
                for (member, score) in reply.pairs() {
                    if self.count.is_some() {
                        encode_header(&mut out, b'*', 2);
                    }
                    out.extend_from_slice(member.raw());
                    match score.as_bytes().filter(|_| is_resp3) {
                        Some(digits) => out.extend_from_slice(&[b",", digits, b"\r\n"].concat()),
                        None => out.extend_from_slice(score.raw()),
                    }
                }
            }
            _ => out.extend_from_slice(reply.raw()),
        }
        out
    }
}

fn one_of(word: &[u8], choices: [&'static str; 2]) -> Option<&'static str> {
    choices.into_iter().find(|choice| word.eq_ignore_ascii_case(choice.as_bytes()))
}

fn positive(word: &[u8]) -> Option<i64> {
    integer(word).filter(|number| *number > 0 && word[0].is_ascii_digit() && word[0] != b'0')
}

/// To the server, 0 means for ever, and old versions round a millisecond down to that.
fn seconds(time: Duration) -> String {
    format!("{:.3}", time.as_secs_f64().max(0.001) + 0.001)
}
