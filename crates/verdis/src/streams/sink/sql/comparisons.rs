//! Finds the parameters that an SQLite statement compares with numbers. No I/O.
//!
//! A field is text, and SQLite ranks all text above all numbers unless a column's type converts it.
//! So `:amount > 100` would always hold. Binding every field of digits as a number is no cure, since
//! `007` would be stored as `7`. Each use of a parameter is therefore bound as its comparison needs.

use std::ops::Range;

use rusqlite::types::ValueRef;

use super::Dialect;
use super::statements::{is_blank, is_word_start};
use crate::streams::entry::SinkError;
use crate::streams::entry::path::MILLIS;

/// How one use of a parameter is bound.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Binding {
    Text,
    /// It is tested for equality with a number, or ranked against another parameter.
    NumberOrText,
    /// It is ranked against a number, so an entry with anything else fails.
    Number,
    /// It is ranked against a value of unknown type, which is safe only if it is no number.
    Ambiguous,
}

/// Private-use characters that end a parameter's name, and so make it a parameter of its own.
const MARKS: [(Binding, char); 3] = [
    (Binding::NumberOrText, '\u{e001}'),
    (Binding::Number, '\u{e002}'),
    (Binding::Ambiguous, '\u{e003}'),
];

const NUMBER_FUNCTIONS: &str = "abs avg ceil ceiling count floor instr julianday length octet_length \
    pow power random round sign sqrt sum total trunc unicode unixepoch";
const TEXT_FUNCTIONS: &str = "cast char concat date datetime format hex lower ltrim printf replace \
    rtrim strftime substr substring time trim upper";
/// These give one of their arguments.
const CHOICES: &str = "coalesce ifnull nullif min max";
const ARITHMETIC: &str = "+ - * / % & |";
/// What an operand of a comparison cannot go past.
const BOUNDARIES: &str = ", ; < > = ! and as between by case do else end from group having in is \
    limit not on or order returning select set then union values when where";

impl Binding {
    /// Takes the mark off a parameter's name.
    pub(crate) fn of(name: &str) -> (Self, &str) {
        let marked = |&(binding, mark): &(Self, char)| Some((binding, name.strip_suffix(mark)?));
        MARKS.iter().find_map(marked).unwrap_or((Self::Text, name))
    }

    pub(crate) fn bind<'a>(self, name: &str, value: &'a [u8]) -> Result<ValueRef<'a>, SinkError> {
        let text = str::from_utf8(value).ok();
        let number = text.filter(|_| self != Self::Text).and_then(number);
        match (self, number) {
            (Self::Ambiguous, Some(_)) => Err(SinkError::new(format_args!(
                ":{name} holds a number, and SQLite would compare it as text, which ranks above all numbers; write CAST(:{name} AS NUMERIC), or CAST(:{name} AS TEXT)"
            ))
            .fatal()),
            (Self::Number, None) => Err(SinkError::new(format_args!(
                "its {name} is compared with a number, and is none"
            ))),
            (_, Some(number)) => Ok(number),
            (_, None) if text.is_some() => Ok(ValueRef::Text(value)),
            (_, None) => Ok(ValueRef::Blob(value)),
        }
    }
}

fn number(text: &str) -> Option<ValueRef<'static>> {
    let text = text.trim_ascii();
    let real = || text.parse().ok().filter(|real: &f64| real.is_finite()).map(ValueRef::Real);
    text.parse().ok().map(ValueRef::Integer).or_else(real)
}

/// The statement with a mark on each parameter that is not plain text, and `dot` for their dots.
pub(crate) fn mark(statement: &str, dot: &str) -> String {
    let words = Words(Dialect::Sqlite.tokens(statement).filter(|token| !is_blank(token)).collect());
    let (mut text, mut at) = (String::new(), 0);
    for token in Dialect::Sqlite.tokens(statement) {
        if is_parameter(token) {
            text += &token.replace('.', dot);
            let binding = words.binding(at);
            text.extend(MARKS.iter().find(|mark| mark.0 == binding).map(|mark| mark.1));
        } else {
            text += token;
        }
        at += usize::from(!is_blank(token));
    }
    text
}

/// The text without its marks, for a message.
pub(crate) fn unmarked(text: &str) -> String {
    text.replace(MARKS.map(|mark| mark.1), "")
}

fn is_parameter(token: &str) -> bool {
    token.strip_prefix([':', '@']).is_some_and(|name| name.starts_with(is_word_start))
}

/// What a parameter is compared with.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Operand {
    Number,
    Text,
    /// An operator converts the parameter to the column's type. A function does not.
    Column,
    Parameter,
    Unknown,
}

/// A statement's tokens, without spaces and comments. An index before the first wraps around, and so
/// is as empty as one after the last.
struct Words<'a>(Vec<&'a str>);

impl Words<'_> {
    fn get(&self, at: usize) -> &str {
        self.0.get(at).copied().unwrap_or_default()
    }

    /// Whether the token at `at` is in a list with spaces between its words.
    fn is(&self, at: usize, list: &str) -> bool {
        list.split(' ').any(|word| word.eq_ignore_ascii_case(self.get(at)))
    }

    fn is_before(&self, at: usize, list: &str) -> bool {
        self.is(at.wrapping_sub(1), list)
    }

    /// The `>` of JSON's `->` and `->>`, or their `-`.
    fn is_arrow(&self, at: usize) -> bool {
        let starts = |at: usize| self.is(at, "-") && self.is(at.wrapping_add(1), ">");
        starts(at) || (self.is(at, ">") && (1..=2).any(|back| starts(at.wrapping_sub(back))))
    }

    fn is_boundary(&self, at: usize) -> bool {
        self.is(at, BOUNDARIES) && !self.is_arrow(at)
    }

    /// Walks over whole brackets, and stops at one that is unmatched or where `stops` holds.
    fn walk(
        &self,
        mut places: impl Iterator<Item = usize>,
        [open, close]: [&str; 2],
        stops: impl Fn(usize) -> bool,
    ) -> Option<usize> {
        let mut depth = 0_usize;
        places.find(|&at| {
            let is_end = depth == 0 && (self.get(at) == close || stops(at));
            depth += usize::from(self.get(at) == open);
            depth = depth.saturating_sub(usize::from(self.get(at) == close));
            is_end
        })
    }

    fn forward(&self, from: usize, stops: impl Fn(usize) -> bool) -> usize {
        self.walk(from..self.0.len(), ["(", ")"], stops).unwrap_or(self.0.len().max(from))
    }

    fn back(&self, from: usize, stops: impl Fn(usize) -> bool) -> usize {
        self.walk((0..from).rev(), [")", "("], stops).map_or(0, |at| at + 1)
    }

    fn operand_from(&self, start: usize) -> Range<usize> {
        start..self.forward(start, |at| self.is_boundary(at))
    }

    fn operand_until(&self, end: usize) -> Range<usize> {
        self.back(end, |at| self.is_boundary(at))..end
    }

    /// The items of the list that starts at `start`, just inside its bracket.
    fn items(&self, start: usize) -> impl Iterator<Item = Range<usize>> {
        let item = |start| start..self.forward(start, |at| self.is(at, ","));
        std::iter::successors(Some(item(start)), move |last| {
            self.is(last.end, ",").then(|| item(last.end + 1))
        })
    }

    fn kind(&self, operand: Range<usize>, depth: usize) -> Operand {
        let Range { start, end } = operand;
        let has =
            |test: &dyn Fn(usize) -> bool| self.forward(start, |at| at >= end || test(at)) < end;
        let first = self.get(start);
        if start >= end || depth > 16 {
            Operand::Unknown
        } else if has(&|at| self.is(at, "|") && self.is(at + 1, "|")) {
            Operand::Text
        } else if has(&|at| self.is(at, ARITHMETIC) && !self.is_arrow(at))
            || first.starts_with(|first: char| first.is_ascii_digit() || first == '.')
            || first.strip_prefix([':', '@']) == Some(MILLIS)
            || self.is(start, "true false")
        {
            Operand::Number
        } else if has(&|at| self.is_arrow(at)) {
            Operand::Unknown
        } else if is_parameter(first) {
            Operand::Parameter
        } else if first.starts_with('\'') || self.is(start, "null") {
            Operand::Text
        } else if first == "(" {
            self.kind(
                self.operand_from(start + 1 + usize::from(self.is(start + 1, "select"))),
                depth + 1,
            )
        } else if !self.is(start + 1, "(") {
            Operand::Column
        } else if self.is(start, NUMBER_FUNCTIONS)
            || (self.is(start, "cast") && !self.is_before(end - 1, "text"))
        {
            Operand::Number
        } else if self.is(start, TEXT_FUNCTIONS) {
            Operand::Text
        } else if self.is(start, CHOICES) {
            let mut kinds = self.items(start + 2).map(|item| self.kind(item, depth + 1));
            kinds
                .find(|kind| matches!(kind, Operand::Number | Operand::Text))
                .unwrap_or(Operand::Unknown)
        } else {
            Operand::Unknown
        }
    }

    fn binding(&self, at: usize) -> Binding {
        if self.kind(at..at + 1, 0) == Operand::Number {
            return Binding::Text;
        }
        let mut own = at..at + 1;
        // Brackets, and functions such as coalesce, pass the value on to what is around them.
        while self.is_before(own.start, "( ,") && self.is(own.end, ") ,") {
            let inside = self.back(own.start, |_| false)..self.forward(own.end, |_| false);
            let Some(open) = inside.start.checked_sub(1) else { break };
            if self.is_before(open, "min max") && inside != own {
                let others = self.items(inside.start).filter(|item| *item != own);
                return ranked(others.map(|item| match self.kind(item, 0) {
                    Operand::Column => Operand::Unknown,
                    kind => kind,
                }));
            } else if self.is_before(open, "nullif")
                && self.kind(open - 1..inside.end + 1, 0) == Operand::Number
            {
                return Binding::NumberOrText;
            } else if self.is_before(open, "in") {
                let end = open - 1 - usize::from(self.is_before(open - 1, "not"));
                return equated([self.kind(self.operand_until(end), 0)]);
            } else if self.is_before(open, CHOICES) {
                own = open - 1..inside.end + 1;
            } else if inside == own
                && (self.is_before(open, BOUNDARIES) || self.is_before(open, "("))
            {
                own = open..inside.end + 1;
            } else {
                break;
            }
        }
        // Arithmetic converts text by itself.
        if self.is_before(own.start, ARITHMETIC) || self.is(own.end, ARITHMETIC) {
            return Binding::Text;
        }
        match self.as_left_side(&own) {
            Binding::Text => self.as_right_side(own.start),
            binding => binding,
        }
    }

    fn as_left_side(&self, own: &Range<usize>) -> Binding {
        let operator = own.end + usize::from(self.is(own.end, "not"));
        let next = (operator..).find(|&at| !self.is(at, "< > = ! is not")).unwrap_or(operator);
        let kind = |start| self.kind(self.operand_from(start), 0);
        if self.is(operator, "between") {
            ranked([kind(operator + 1), kind(self.operand_from(operator + 1).end + 1)])
        } else if self.is(operator, "in") && self.is(operator + 2, "select") {
            equated([kind(operator + 1)])
        } else if self.is(operator, "in") {
            equated(self.items(operator + 2).map(|item| self.kind(item, 0)))
        } else if self.is_before(own.start, "case") {
            equated([kind(own.end + 1)])
        } else {
            self.compared(operator..next, || kind(next))
        }
    }

    fn as_right_side(&self, start: usize) -> Binding {
        let kind = |end| self.kind(self.operand_until(end), 0);
        let lower_bound =
            if self.is_before(start, "and") { self.operand_until(start - 1).start } else { start };
        if self.is_before(lower_bound, "between") {
            let between = lower_bound - 1;
            return ranked([kind(between - usize::from(self.is_before(between, "not")))]);
        }
        let is_operator = |at: usize| self.is(at, "< > = ! is not") && !self.is_arrow(at);
        let operator = (0..start).rev().find(|&at| !is_operator(at)).map_or(0, |at| at + 1);
        self.compared(operator..start, || kind(operator))
    }

    fn compared(&self, operator: Range<usize>, other: impl Fn() -> Operand) -> Binding {
        match self.0.get(operator).unwrap_or_default().concat().to_ascii_lowercase().as_str() {
            "<" | "<=" | ">" | ">=" => ranked([other()]),
            "=" | "==" | "!=" | "<>" | "is" | "isnot" => equated([other()]),
            _ => Binding::Text,
        }
    }
}

fn ranked(others: impl IntoIterator<Item = Operand>) -> Binding {
    let others = Vec::from_iter(others);
    let rules = [
        (Operand::Number, Binding::Number),
        (Operand::Unknown, Binding::Ambiguous),
        (Operand::Parameter, Binding::NumberOrText),
    ];
    rules.iter().find(|rule| others.contains(&rule.0)).map_or(Binding::Text, |rule| rule.1)
}

fn equated(others: impl IntoIterator<Item = Operand>) -> Binding {
    let has_number = others.into_iter().any(|other| other == Operand::Number);
    if has_number { Binding::NumberOrText } else { Binding::Text }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    proptest! {
        #[test]
        fn any_text_is_kept(words in prop::collection::vec(prop::sample::select(vec![
            ":a", "(", ")", ",", ">", "=", "-", "1", "in", "not", "max", "nullif", "between", "and", "cast", "case",
        ]), 0..12)) {
            let text = words.join(" ");
            prop_assert_eq!(super::unmarked(&super::mark(&text, ".")), text);
        }
    }
}
