//! Success conditions: when a normal reply says no.

use std::fmt;
use std::sync::Arc;

use crate::resp::{Arguments, Reply, integer, uppercase};

/// Decides whether a normal reply is `Confirmed` or `Unmet`, in place of the built-in rule.
///
/// ```
/// use verdis::{Batch, Condition, redis::Cmd};
///
/// let mut batch = Batch::new();
/// batch.push(Cmd::del("lock")).expect(Condition::non_zero());
/// batch.push(Cmd::decr("stock", 1)).expect(Condition::new(|reply| reply.as_int() >= Some(0)));
/// ```
#[derive(Clone)]
pub struct Condition(Arc<dyn Fn(Reply<'_>) -> bool + Send + Sync>);

impl Condition {
    /// Met when `test` returns true. It never sees an error reply.
    pub fn new(test: impl Fn(Reply<'_>) -> bool + Send + Sync + 'static) -> Self {
        Self(Arc::new(test))
    }

    /// Met by every normal reply.
    #[must_use]
    pub fn always() -> Self {
        Self::new(|_| true)
    }

    /// Met unless the reply is nil.
    #[must_use]
    pub fn non_nil() -> Self {
        Self::new(|reply| !reply.is_nil())
    }

    /// Met unless the reply is the integer 0.
    #[must_use]
    pub fn non_zero() -> Self {
        Self::new(|reply| reply.as_int() != Some(0))
    }

    pub(crate) fn is_met(&self, reply: Reply<'_>) -> bool {
        self.0(reply)
    }
}

impl fmt::Debug for Condition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Condition")
    }
}

/// The built-in success condition of a conditional write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Rule {
    Always,
    NonNil,
    /// `SET NX GET` writes exactly when there was no old value.
    Nil,
    Positive,
    /// One number per hash field, where 0 and -2 say that the field was left alone.
    EveryField,
    /// `SET IFEQ GET` and its kin answer with the old value, whether or not they wrote.
    OldValue,
    /// BITFIELD answers nil for each step that `OVERFLOW FAIL` stopped.
    NoNilElement,
    /// INCREX answers with the value and the increment that it applied.
    Incremented,
    /// XDELEX answers 2 for each entry that it kept because a group still needs it.
    NoneKept,
    /// As `NoneKept`, for XACKDEL, which acknowledges such an entry all the same.
    NoneKeptAfterAck,
    /// MIGRATE answers NOKEY if there was nothing to move.
    Moved,
    /// WAIT and WAITAOF answer with counts, which must reach those asked for.
    Acknowledged,
}

impl Rule {
    /// `name` is upper case, and `rest` starts behind it.
    #[inline]
    pub(crate) fn of(name: &[u8], rest: Arguments<'_>) -> Self {
        let has = |skip: usize, take: usize, words: &[&str]| {
            let mut options = rest.clone().skip(skip).take(take);
            options
                .any(|option| words.iter().any(|word| option.eq_ignore_ascii_case(word.as_bytes())))
        };
        match name {
            b"SET" if rest.len() > 2 => SetOptions::of(rest).rule(),
            b"SETNX" | b"MSETNX" | b"HSETNX" | b"RENAMENX" | b"EXPIRE" | b"PEXPIRE"
            | b"EXPIREAT" | b"PEXPIREAT" | b"PERSIST" | b"COPY" | b"MOVE" | b"SMOVE"
            | b"LPUSHX" | b"RPUSHX" | b"LINSERT" | b"DELIFEQ" | b"MSETEX" | b"HSETEX"
            | b"VSETATTR" | b"CF.ADDNX" => Self::Positive,
            b"DELEX" if rest.len() > 1 => Self::Positive,
            b"HEXPIRE" | b"HPEXPIRE" | b"HEXPIREAT" | b"HPEXPIREAT" | b"HPERSIST" => {
                Self::EveryField
            }
            b"XDELEX" => Self::NoneKept,
            b"XACKDEL" => Self::NoneKeptAfterAck,
            b"MIGRATE" => Self::Moved,
            b"WAIT" | b"WAITAOF" => Self::Acknowledged,
            // These answer nil only when NOMKSTREAM, NX or XX stopped them.
            b"XADD" | b"JSON.SET" => Self::NonNil,
            b"BITFIELD" if has(1, usize::MAX, &["FAIL"]) => Self::NoNilElement,
            b"INCREX" if !has(1, usize::MAX, &["SATURATE"]) => {
                let is_by = |word: &&[u8]| {
                    word.eq_ignore_ascii_case(b"BYINT") || word.eq_ignore_ascii_case(b"BYFLOAT")
                };
                let by = rest.skip(1).skip_while(|word| !is_by(word)).nth(1);
                let by = by.and_then(|by| str::from_utf8(by).ok()?.parse::<f64>().ok());
                if by == Some(0.0) { Self::Always } else { Self::Incremented }
            }
            b"ZADD" | b"GEOADD" => {
                let is_option = |word: &&[u8]| {
                    ["NX", "XX", "GT", "LT", "CH", "INCR"]
                        .iter()
                        .any(|option| word.eq_ignore_ascii_case(option.as_bytes()))
                };
                let options = rest.clone().skip(1).take_while(is_option).count();
                if has(1, options, &["INCR"]) {
                    Self::NonNil
                } else if has(1, options, &["NX"])
                    || (has(1, options, &["CH"]) && has(1, options, &["XX", "GT", "LT"]))
                {
                    Self::Positive
                } else {
                    // Without CH, 0 is also the answer to a successful update.
                    Self::Always
                }
            }
            _ => Self::Always,
        }
    }

    #[inline]
    pub(crate) fn is_met(self, reply: Reply<'_>, command: &[u8]) -> bool {
        match self {
            Self::Always => true,
            Self::NonNil => !reply.is_nil(),
            Self::Nil => reply.is_nil(),
            Self::Positive => reply.as_int().is_none_or(|number| number > 0),
            Self::EveryField => reply.elements().all(|field| field.as_int() > Some(0)),
            Self::NoNilElement => !reply.elements().any(Reply::is_nil),
            Self::Incremented => !matches!(
                reply.elements().nth(1).map(Reply::raw),
                Some(b":0\r\n" | b",0\r\n" | b"$1\r\n0\r\n")
            ),
            Self::NoneKept | Self::NoneKeptAfterAck => {
                reply.elements().all(|entry| entry.as_int() != Some(2))
            }
            Self::Moved => !reply.is_status("NOKEY"),
            Self::Acknowledged => {
                let counts = reply.as_int().into_iter();
                let counts = counts.chain(reply.elements().filter_map(Reply::as_int));
                let asked = Arguments::new(command).skip(1).map(integer);
                counts.zip(asked).all(|(count, asked)| Some(count) >= asked)
            }
            Self::OldValue => {
                let mut rest = Arguments::new(command);
                rest.next();
                SetOptions::of(rest).wrote_over(reply.as_bytes())
            }
        }
    }

    /// For a reply that was too long to keep, and so was neither nil nor an error.
    pub(crate) fn is_met_by_long_reply(self) -> Option<bool> {
        match self {
            Self::Always | Self::NonNil => Some(true),
            Self::Nil => Some(false),
            _ => None,
        }
    }

    /// Whether a reply that does not meet the rule shows that part of the command wrote all the same.
    pub(crate) fn wrote_in_part(self, reply: Reply<'_>, command: &[u8]) -> bool {
        match self {
            Self::EveryField => reply.elements().any(|field| field.as_int() > Some(0)),
            Self::NoneKept => reply.elements().any(|entry| entry.as_int() == Some(1)),
            Self::NoneKeptAfterAck => true,
            Self::NoNilElement => {
                let is = |word: &[u8], step: &str| word.eq_ignore_ascii_case(step.as_bytes());
                let steps = Arguments::new(command)
                    .skip(2)
                    .filter(|word| is(word, "GET") || is(word, "SET") || is(word, "INCRBY"));
                steps
                    .zip(reply.elements())
                    .any(|(step, result)| !is(step, "GET") && !result.is_nil())
            }
            _ => false,
        }
    }
}

/// Redis 8 gives two replies to `SET ... GET` with a digest of the wrong length.
pub(super) fn has_bad_digest(rest: Arguments<'_>) -> bool {
    let SetOptions { get, comparison, .. } = SetOptions::of(rest);
    get && comparison.is_some_and(|comparison| comparison.by_digest && comparison.with.len() != 16)
}

#[derive(Default)]
struct SetOptions<'a> {
    get: bool,
    nx: bool,
    xx: bool,
    comparison: Option<Comparison<'a>>,
}

struct Comparison<'a> {
    with: &'a [u8],
    by_digest: bool,
    wants_equal: bool,
}

impl<'a> SetOptions<'a> {
    fn of(rest: Arguments<'a>) -> Self {
        let mut found = Self::default();
        let mut options = rest.skip(2);
        while let Some(option) = options.next() {
            match uppercase(option, &mut [0; 48]) {
                b"GET" => found.get = true,
                b"NX" => found.nx = true,
                b"XX" => found.xx = true,
                word @ (b"IFEQ" | b"IFNE" | b"IFDEQ" | b"IFDNE") => {
                    found.comparison = options.next().map(|with| Comparison {
                        with,
                        by_digest: word.starts_with(b"IFD"),
                        wants_equal: word.ends_with(b"EQ"),
                    });
                }
                _ => {}
            }
        }
        found
    }

    fn rule(&self) -> Rule {
        match (self.get, self.comparison.is_some()) {
            (true, true) => Rule::OldValue,
            (true, false) if self.nx => Rule::Nil,
            (true, false) if !self.xx => Rule::Always,
            _ => Rule::NonNil,
        }
    }

    fn wrote_over(&self, old: Option<&[u8]>) -> bool {
        let Some(comparison) = &self.comparison else { return true };
        let is_equal = old.is_some_and(|old| {
            if comparison.by_digest {
                redis::calculate_value_digest(old).as_bytes().eq_ignore_ascii_case(comparison.with)
            } else {
                old == comparison.with
            }
        });
        is_equal == comparison.wants_equal
    }
}
