//! Finds the arguments that the server would refuse, so that no row applies in part for a wrong cell.

/// The largest power of ten in a `long double`, in which the server adds floats.
const MAX_LONG_EXPONENT: i64 = 4932;
/// The server keeps an expiry time as milliseconds since 1970, in 63 bits. This leaves room for today.
const MAX_SECONDS: i64 = i64::MAX / 1000 - (1 << 33);

/// What an argument must be.
#[derive(Clone, Copy, Debug)]
pub(super) enum Kind {
    Integer,
    Offset,
    Bit,
    /// A time to live. One that sets a value too must be above 0.
    Expiry {
        is_positive: bool,
        is_seconds: bool,
    },
    Score,
    Increment,
    Longitude,
    Latitude,
    Timestamp,
    Json,
}

/// The places of a common command's numbers, and of its JSON.
pub(super) fn places(words: &[&[u8]]) -> Vec<(usize, Kind)> {
    let is_one_of = |place: usize, names: &[&str]| {
        names.iter().any(|name| words[place].eq_ignore_ascii_case(name.as_bytes()))
    };
    let expiry = |is_positive, is_seconds| Kind::Expiry { is_positive, is_seconds };
    let times = |from: usize| {
        let flags = (from..words.len()).filter(|&at| is_one_of(at, &["EX", "PX", "EXAT", "PXAT"]));
        flags.map(|flag| (flag + 1, expiry(true, is_one_of(flag, &["EX", "EXAT"])))).collect()
    };
    let after_flags = || {
        (2..words.len()).skip_while(|&at| is_one_of(at, &["NX", "XX", "GT", "LT", "CH", "INCR"]))
    };
    match words.first().map(|name| name.to_ascii_uppercase()).unwrap_or_default().as_slice() {
        b"INCRBY" | b"DECRBY" | b"LSET" | b"LREM" | b"MOVE" => vec![(2, Kind::Integer)],
        b"EXPIRE" | b"EXPIREAT" => vec![(2, expiry(false, true))],
        b"PEXPIRE" | b"PEXPIREAT" => vec![(2, expiry(false, false))],
        b"HEXPIRE" | b"HPEXPIRE" | b"HEXPIREAT" | b"HPEXPIREAT" | b"SETRANGE" | b"LPOP"
        | b"RPOP" | b"SPOP" | b"ZPOPMIN" | b"ZPOPMAX" | b"RESTORE" => vec![(2, Kind::Offset)],
        b"SETBIT" => vec![(2, Kind::Offset), (3, Kind::Bit)],
        b"HINCRBY" => vec![(3, Kind::Integer)],
        b"LTRIM" | b"ZREMRANGEBYRANK" => vec![(2, Kind::Integer), (3, Kind::Integer)],
        b"SETEX" => vec![(2, expiry(true, true))],
        b"PSETEX" => vec![(2, expiry(true, false))],
        b"SET" => times(3),
        b"GETEX" => times(2),
        b"INCRBYFLOAT" => vec![(2, Kind::Increment)],
        b"HINCRBYFLOAT" => vec![(3, Kind::Increment)],
        b"ZINCRBY" => vec![(2, Kind::Score)],
        b"ZADD" => after_flags().step_by(2).map(|place| (place, Kind::Score)).collect(),
        b"GEOADD" => after_flags()
            .step_by(3)
            .flat_map(|place| [(place, Kind::Longitude), (place + 1, Kind::Latitude)])
            .collect(),
        b"TS.ADD" => vec![(2, Kind::Timestamp)],
        b"JSON.SET" | b"JSON.MERGE" | b"JSON.NUMINCRBY" => vec![(3, Kind::Json)],
        _ => Vec::new(),
    }
}

impl Kind {
    pub(super) fn is_number(self) -> bool {
        !matches!(self, Self::Json)
    }

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Integer => "a plain whole number there, such as -40",
            Self::Offset => "a plain whole number from 0 up there",
            Self::Bit => "0 or 1 there",
            Self::Expiry { is_positive: true, .. } => {
                "a time as a plain whole number above 0 there"
            }
            Self::Expiry { .. } => "a time as a plain whole number there",
            Self::Score | Self::Increment => "a number such as -1.5 there",
            Self::Longitude => "a longitude from -180 to 180 there",
            Self::Latitude => "a latitude from -85.05112878 to 85.05112878 there",
            Self::Timestamp => "milliseconds as a plain whole number, or *, there",
            Self::Json => "JSON there",
        }
    }

    #[inline]
    pub(super) fn takes(self, word: &[u8]) -> bool {
        // Most numbers are short and whole, and need no parsing.
        let is_short = matches!(word, [b'1'..=b'9', rest @ ..] if rest.len() < 15 && rest.iter().all(u8::is_ascii_digit));
        (is_short && !matches!(self, Self::Bit | Self::Longitude | Self::Latitude))
            || self.takes_other(word)
    }

    fn takes_other(self, word: &[u8]) -> bool {
        let Ok(text) = str::from_utf8(word) else { return false };
        // The server takes an integer only as it would write it: no plus, no leading zero.
        let integer = || match word {
            [b'0'] | [b'1'..=b'9', ..] | [b'-', b'1'..=b'9', ..] => text.parse::<i64>().ok(),
            _ => None,
        };
        let is_within = |limit: f64| text.parse::<f64>().is_ok_and(|number| number.abs() <= limit);
        match self {
            Self::Integer => integer().is_some(),
            Self::Offset => integer().is_some_and(|number| number >= 0),
            Self::Bit => matches!(word, b"0" | b"1"),
            Self::Expiry { is_positive, is_seconds } => integer().is_some_and(|number| {
                (number > 0 || !is_positive)
                    && (!is_seconds || (-MAX_SECONDS..=MAX_SECONDS).contains(&number))
            }),
            Self::Score | Self::Increment => {
                text.parse().is_ok_and(f64::is_normal)
                    || self.takes_float(&text.to_ascii_lowercase())
            }
            Self::Longitude => is_within(180.0),
            Self::Latitude => is_within(85.051_128_78),
            Self::Timestamp => word == b"*" || integer().is_some_and(|number| number >= 0),
            Self::Json => serde_json::from_str::<serde::de::IgnoredAny>(text).is_ok(),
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
