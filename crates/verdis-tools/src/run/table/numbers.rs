//! Finds the cells that fill an argument which the server must read as a number, and cannot.

use super::Table;
use crate::Error;
use crate::run::bad_lines::BadLines;
use crate::run::check::{READ_LINES, Run};

/// The largest power of ten in a `long double`, in which the server adds floats.
const MAX_LONG_EXPONENT: i64 = 4932;

#[derive(Clone, Copy)]
enum Number {
    Integer,
    /// A time to live that sets a value too.
    Positive,
    Score,
    Increment,
}

impl Run {
    /// The rows of a table that the server will refuse for a cell that is no number.
    pub fn check_numbers(&self) -> Result<BadLines, Error> {
        let mut found = BadLines::default();
        let Some(table) = &self.options.table else { return Ok(found) };
        let mut chunker = self.chunker()?;
        while let Some(chunk) =
            chunker.next(READ_LINES).map_err(|error| self.source.explain(&error))?
        {
            for lines in chunk.units() {
                let number = chunk.lines[lines.start].number;
                let complaint =
                    chunk.lines[lines].iter().enumerate().find_map(|(command, line)| {
                        table.complain(command, &Vec::from_iter(chunk.batch.arguments(line.index)?))
                    });
                complaint.inspect(|text| found.list(number..=number, number, text));
            }
        }
        Ok(found)
    }
}

impl Table {
    /// `words` are the arguments that a row has made of the template at `command`.
    fn complain(&self, command: usize, words: &[&[u8]]) -> Option<String> {
        let (template, places) = self.commands.get(command)?;
        numbers(words).into_iter().find_map(|(place, kind)| {
            let word = words.get(place).filter(|word| !kind.takes(word))?;
            let name = template.arguments().nth(place)?.names().next()?;
            let (column, word) = (&self.names[places[name]].text, String::from_utf8_lossy(word));
            Some(format!(
                "`{column}` gives \"{word:.40}\", and the server takes only {}",
                kind.name()
            ))
        })
    }
}

/// The places of a common command's numbers.
fn numbers(words: &[&[u8]]) -> Vec<(usize, Number)> {
    let is_one_of = |place: usize, names: &[&str]| {
        names.iter().any(|name| words[place].eq_ignore_ascii_case(name.as_bytes()))
    };
    let times = |from: usize| {
        let flags = (from..words.len()).filter(|&at| is_one_of(at, &["EX", "PX", "EXAT", "PXAT"]));
        flags.map(|flag| (flag + 1, Number::Positive)).collect()
    };
    match words.first().map(|name| name.to_ascii_uppercase()).unwrap_or_default().as_slice() {
        b"INCRBY" | b"DECRBY" | b"EXPIRE" | b"PEXPIRE" | b"EXPIREAT" | b"PEXPIREAT"
        | b"HEXPIRE" | b"HPEXPIRE" | b"HEXPIREAT" | b"HPEXPIREAT" | b"SETRANGE" | b"LSET"
        | b"LREM" => vec![(2, Number::Integer)],
        b"HINCRBY" => vec![(3, Number::Integer)],
        b"LTRIM" => vec![(2, Number::Integer), (3, Number::Integer)],
        b"SETEX" | b"PSETEX" => vec![(2, Number::Positive)],
        b"SET" => times(3),
        b"GETEX" => times(2),
        b"INCRBYFLOAT" => vec![(2, Number::Increment)],
        b"HINCRBYFLOAT" => vec![(3, Number::Increment)],
        b"ZINCRBY" => vec![(2, Number::Score)],
        b"ZADD" => (2..words.len())
            .skip_while(|&at| is_one_of(at, &["NX", "XX", "GT", "LT", "CH", "INCR"]))
            .step_by(2)
            .map(|place| (place, Number::Score))
            .collect(),
        _ => Vec::new(),
    }
}

impl Number {
    fn name(self) -> &'static str {
        match self {
            Self::Integer => "a plain whole number there, such as -40",
            Self::Positive => "a plain whole number above 0 there",
            Self::Score | Self::Increment => "a number such as -1.5 there",
        }
    }

    fn takes(self, word: &[u8]) -> bool {
        let Ok(text) = str::from_utf8(word) else { return false };
        // The server takes an integer only as it would write it: no plus, no leading zero.
        let integer = || text.parse::<i64>().ok().filter(|number| number.to_string() == text);
        match self {
            Self::Integer => integer().is_some(),
            Self::Positive => integer().is_some_and(|number| number > 0),
            Self::Score | Self::Increment => self.takes_float(&text.to_ascii_lowercase()),
        }
    }

    /// As C's `strtod` and `strtold`, without NaN and without what is too large or too small for them.
    fn takes_float(self, text: &str) -> bool {
        let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
        if let Some(hex) = unsigned.strip_prefix("0x") {
            // Servers differ on these, so they are left to the server.
            return hex.starts_with(|letter: char| letter.is_ascii_hexdigit() || letter == '.');
        }
        let Some(value) = text.parse::<f64>().ok().filter(|value| !value.is_nan()) else {
            return false;
        };
        let (digits, exponent) = unsigned.split_once('e').unwrap_or((unsigned, "0"));
        let is_zero = digits.bytes().all(|byte| matches!(byte, b'0' | b'.'));
        let fits_a_double = is_zero || (value.is_finite() && value != 0.0);
        match (self, unsigned.starts_with("inf")) {
            (Self::Score, is_infinity) => is_infinity || fits_a_double,
            (_, true) => false,
            _ => {
                let range = -MAX_LONG_EXPONENT..=MAX_LONG_EXPONENT;
                fits_a_double || exponent.parse().is_ok_and(|power| range.contains(&power))
            }
        }
    }
}
