//! The functions that a rewritten expression calls, and the state of one run.

use std::cell::{Cell, OnceCell};

use jaq_core::box_iter::box_once;
use jaq_core::data::HasLut;
use jaq_core::native::{Fun, bome, v};
use jaq_core::ops::{Cmp, Math};
use jaq_core::{Ctx, DataT, Error, Exn, Lut, Native, RunPtr, ValXs};
use jaq_json::{Num, Val};
use jaq_std::ValT;

use super::input::{self, MAX_DIGITS, MAX_NESTING};
use super::regex::{self, Parts};
use crate::streams::entry::{Entry, SinkError};

// No expression can spell these names.
pub(super) const ENTRY: &str = "!entry";
pub(super) const PATH: &str = "!path";
pub(super) const METER: &str = "!meter";

/// The work that one entry may take, in values or 16 bytes of text that pass the meter.
const WORK: usize = 250_000;
const WORK_PER_ENTRY_BYTE: usize = 8;

/// Tells jaq which values and which state a filter runs on.
pub(super) struct OnEntry;

impl DataT for OnEntry {
    type V<'a> = Val;
    type Data<'a> = &'a Run<'a>;
}

/// A function's arguments, and its input.
type Call<'a> = (Ctx<'a, OnEntry>, Val);

/// One run of an expression on one entry.
pub(super) struct Run<'a> {
    code: &'a Lut<OnEntry>,
    paths: &'a [Vec<String>],
    entry: &'a Entry,
    whole: OnceCell<Result<Val, SinkError>>,
    work_left: Cell<usize>,
    /// Why the entry could not be read, the last time that this failed.
    unreadable: Cell<Option<SinkError>>,
}

impl<'a> HasLut<'a, OnEntry> for &'a Run<'a> {
    fn lut(&self) -> &'a Lut<OnEntry> {
        self.code
    }
}

impl<'a> Run<'a> {
    pub(super) fn new(code: &'a Lut<OnEntry>, paths: &'a [Vec<String>], entry: &'a Entry) -> Self {
        let work_left = Cell::new(WORK + entry.size() * WORK_PER_ENTRY_BYTE);
        Self { code, paths, entry, whole: OnceCell::new(), work_left, unreadable: Cell::new(None) }
    }

    /// Says what went wrong, without the values that jaq's own messages quote.
    pub(super) fn explain(&self, exception: Exn<'_, Val>) -> SinkError {
        let Ok(error) = exception.get_err() else {
            return SinkError::new("the filter takes too much time or memory on it");
        };
        let message = error.to_string();
        if let Some(error) = self.unreadable.take().filter(|own| message.contains(&own.to_string()))
        {
            return error;
        }
        let message = message.trim_start_matches('"');
        let why = match message.split(' ').take(2).collect::<Vec<_>>()[..] {
            ["cannot", "index"] => "it looks inside a value that is no JSON object or array".into(),
            ["cannot", "calculate"] => "it calculates with a value that is no number".into(),
            ["cannot", "parse"] => "it converts a value that is no number or JSON".into(),
            ["cannot", "use"] if let Some((_, kind)) = message.rsplit_once(" as ") => {
                format!("a value is missing, or is no {kind}")
            }
            ["invalid", "regex" | "regex:"] => "its regular expression is not valid".into(),
            _ => "it raised an error".to_owned(),
        };
        SinkError::new(format_args!("the filter fails on it: {why}"))
    }

    fn give(&self, value: Result<Val, SinkError>) -> ValXs<'a, Val> {
        bome(value.map_err(|error| {
            self.unreadable.set(Some(error.clone()));
            Error::str(error)
        }))
    }

    /// Ends the run once its work is used up. `try` cannot catch that.
    fn meter(&self, value: &Val) -> Result<(), Exn<'a, Val>> {
        let left = spend(self.work_left.get(), value, 0);
        self.work_left.set(left.unwrap_or(0));
        left.map(drop).ok_or_else(|| Exn::halt(1))
    }
}

/// The work that is left after `value`. `None` if it is too large or too deep.
fn spend(left: usize, value: &Val, depth: usize) -> Option<usize> {
    // The entry's object is one level around its fields, and the expression may add a few.
    let left = left.checked_sub(1).filter(|_| depth <= MAX_NESTING + 8)?;
    let inner = |left, value| spend(left, value, depth + 1);
    match value {
        Val::TStr(text) | Val::BStr(text) => left.checked_sub(text.len() / 16),
        Val::Num(Num::BigInt(number)) => left.checked_sub(number.bits().try_into().ok()?),
        Val::Arr(elements) => elements.iter().try_fold(left, inner),
        Val::Obj(members) => members.iter().flat_map(<[&Val; 2]>::from).try_fold(left, inner),
        _ => Some(left),
    }
}

/// Ours come first, so they are chosen over jaq's of the same name.
pub(super) fn all() -> impl Iterator<Item = Fun<OnEntry>> {
    let meter = native(|(run, value)| box_once(run.data().meter(&value).map(|()| value)))
        .with_paths(|(run, found)| box_once(run.data().meter(&found.0).map(|()| found)));
    let own: [Fun<OnEntry>; 21] = [
        (METER, v(0), meter),
        (ENTRY, v(0), native(entry)),
        (PATH, v(1), native(path)),
        ("fromjson", v(0), native(from_json)),
        ("matches", v(2), native(|call| search(call, Parts::Matches))),
        ("split_matches", v(2), native(|call| search(call, Parts::Both))),
        ("split_", v(2), native(|call| search(call, Parts::Between))),
        ("_equals", v(2), native(|call| compare(call, Cmp::Eq))),
        ("_plus", v(2), native(|call| calculate(call, Math::Add))),
        ("_number", v(0), native(|(_, value)| bome(Ok(number(&value).unwrap_or(value))))),
        ("<", v(2), native(|call| compare(call, Cmp::Lt))),
        ("<=", v(2), native(|call| compare(call, Cmp::Le))),
        (">", v(2), native(|call| compare(call, Cmp::Gt))),
        (">=", v(2), native(|call| compare(call, Cmp::Ge))),
        ("==", v(2), native(|call| compare(call, Cmp::Eq))),
        ("!=", v(2), native(|call| compare(call, Cmp::Ne))),
        ("+", v(2), native(|call| calculate(call, Math::Add))),
        ("-", v(2), native(|call| calculate(call, Math::Sub))),
        ("*", v(2), native(|call| calculate(call, Math::Mul))),
        ("/", v(2), native(|call| calculate(call, Math::Div))),
        ("%", v(2), native(|call| calculate(call, Math::Rem))),
    ];
    own.into_iter().chain(jaq_core::funs()).chain(jaq_std::funs()).chain(jaq_json::funs())
}

fn native(run: RunPtr<OnEntry>) -> Native<OnEntry> {
    Native::<OnEntry>::new(run)
}

fn entry((context, _): Call<'_>) -> ValXs<'_, Val> {
    let run = *context.data();
    run.give(run.whole.get_or_init(|| input::whole(run.entry)).clone())
}

fn path((mut context, _): Call<'_>) -> ValXs<'_, Val> {
    let run = *context.data();
    let keys = context.pop_var().as_isize().and_then(|at| run.paths.get(at.cast_unsigned()));
    run.give(keys.map_or(Ok(Val::Null), |keys| input::at(run.entry, keys)))
}

fn search((mut context, value): Call<'_>, parts: Parts) -> ValXs<'_, Val> {
    let (flags, pattern) = (context.pop_var(), context.pop_var());
    bome(regex::search(&value, &pattern, &flags, parts))
}

/// jaq's own has no limits. A field that holds JSON is read already, so it passes unchanged.
fn from_json((_, value): Call<'_>) -> ValXs<'_, Val> {
    if matches!(value, Val::Obj(_) | Val::Arr(_)) {
        return bome(Ok(value));
    }
    let json = value.as_utf8_bytes().and_then(|text| str::from_utf8(text).ok());
    let read = json.filter(|json| input::is_valid(json)).and_then(|json| input::read(json).ok());
    bome(read.or_else(|| number(&value)).ok_or_else(|| Error::str("cannot parse it as JSON")))
}

/// The value as a number, if it is one or is the text of one.
fn number(value: &Val) -> Option<Val> {
    match value {
        Val::Num(_) => Some(value.clone()),
        Val::TStr(text) if text.len() <= MAX_DIGITS && text.last()?.is_ascii_digit() => {
            jaq_json::read::parse_single_num(text).map(Val::Num)
        }
        _ => None,
    }
}

fn as_numbers(left: Val, right: Val) -> (Val, Val) {
    number(&left).and_then(|left| Some((left, number(&right)?))).unwrap_or((left, right))
}

fn compare((mut context, _): Call<'_>, how: Cmp) -> ValXs<'_, Val> {
    let (right, left) = (context.pop_var(), context.pop_var());
    // "007" and "7" can be two different ids.
    let is_exact = matches!(how, Cmp::Eq | Cmp::Ne) && left.is_utf8_str() && right.is_utf8_str();
    let (left, right) = if is_exact { (left, right) } else { as_numbers(left, right) };
    bome(Ok(how.run(&left, &right).into()))
}

fn calculate((mut context, _): Call<'_>, how: Math) -> ValXs<'_, Val> {
    let (right, left) = (context.pop_var(), context.pop_var());
    let (left, right) = as_numbers(left, right);
    // jq would repeat the text, as often as a payload says.
    if matches!(how, Math::Mul) && left.as_bytes().or(right.as_bytes()).is_some() {
        return bome(Err(Error::math(left, how, right)));
    }
    bome(how.run(left, right))
}
