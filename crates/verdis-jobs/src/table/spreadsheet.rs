//! What spreadsheets do to text: the traces of it in a file, and how to keep it from happening.

/// The header of the extra column in a file whose cells carry marks. In any other file, an apostrophe
/// is part of the value.
pub(super) const MARKS_COLUMN: &str = "verdis: a leading apostrophe marks text (keep this column)";

/// A spreadsheet keeps this many digits of a number, and shows one of this many in full.
const KEPT_DIGITS: usize = 15;
const SHOWN_DIGITS: usize = 11;
const MONTHS: [&str; 12] = [
    "january",
    "february",
    "march",
    "april",
    "may",
    "june",
    "july",
    "august",
    "september",
    "october",
    "november",
    "december",
];
const ERRORS: [&str; 9] =
    ["#N/A", "#REF!", "#VALUE!", "#NAME?", "#DIV/0!", "#NUM!", "#NULL!", "#SPILL!", "#CALC!"];
/// The same in German, French, Spanish, Italian, Portuguese and Dutch.
const TRANSLATED_ERRORS: &str = "#NV #BEZUG! #WERT! #ZAHL! #VALEUR! #NOM? #NOMBRE! #N/D #¡REF! #¡VALOR! \
    #¿NOMBRE? #¡DIV/0! #¡NUM! #RIF! #VALORE! #NOME? #VALOR! #NÚM! #N/B #VERW! #WAARDE! #NAAM? #DEEL/0! #GETAL!";
const TOTALS: [&str; 14] = [
    "Total",
    "Totals",
    "Subtotal",
    "Grand total",
    "Sum",
    "Summe",
    "Gesamt",
    "Gesamtergebnis",
    "Total général",
    "Totale",
    "Totaal",
    "合计",
    "总计",
    "合計",
];

#[inline]
pub(super) fn is_translated_error(text: &str) -> bool {
    text.starts_with('#') && TRANSLATED_ERRORS.split_whitespace().any(|error| error == text)
}

/// Whether it could be a whole number with a dot before its thousands, as in `1.250`.
pub(super) fn may_have_thousands(number: &[u8]) -> bool {
    let digits = number.strip_prefix(b"-").or(number.strip_prefix(b"+")).unwrap_or(number);
    matches!(digits, [b'1'..=b'9', .., b'.', _, _, _]) && digits.len() <= "999.999".len()
}

/// What a key or id looks like, if that is what a spreadsheet makes of text.
#[inline]
pub(super) fn rewritten(text: &str) -> Option<&'static str> {
    if !text.bytes().any(|byte| matches!(byte, b'+' | b'-' | b'#' | b'\'' | b'=' | b'E')) {
        return None;
    }
    let is_short_number = |text: &str| text.len() <= 2 && is_digits(text);
    let is_short_month = |text: &str| {
        text.len() == 3
            && text.starts_with(char::is_uppercase)
            && is_month(text)
            && !text.ends_with(char::is_uppercase)
    };
    // Without a sign or a decimal mark, such as 12E11, it may well be hexadecimal.
    let unsigned = || {
        text.split_once('E')
            .filter(|(number, _)| matches!(number.as_bytes(), [b'1'..=b'9', b'.' | b',', ..]))
    };
    if let Some((number, exponent)) =
        text.split_once("E+").or_else(|| text.split_once("e+")).or_else(unsigned)
    {
        let (whole, fraction) = number.split_once(['.', ',']).unwrap_or((number, "0"));
        [whole, fraction, exponent]
            .into_iter()
            .all(is_digits)
            .then_some("a number that a spreadsheet has rounded")
    } else if ERRORS.contains(&text) || (text.len() > 3 && text.bytes().all(|byte| byte == b'#')) {
        Some("a spreadsheet's error")
    } else if text.strip_prefix('\'').is_some_and(is_digits) || text.starts_with("=\"") {
        Some("text with a spreadsheet's mark around it")
    } else {
        let (first, second) = text.split_once('-')?;
        let is_date = (is_short_number(first) && is_short_month(second))
            || (is_short_month(first) && is_short_number(second));
        is_date.then_some("a date that a spreadsheet has made of text")
    }
}

/// Whether it is what a spreadsheet calls the row that adds up the others.
pub(super) fn is_total(key: &[u8]) -> bool {
    let word = key.strip_suffix(b":").unwrap_or(key);
    // In small letters it may well be a key.
    key.first().is_some_and(|first| first.is_ascii_uppercase() || !first.is_ascii())
        && TOTALS.iter().any(|label| word.eq_ignore_ascii_case(label.as_bytes()))
}

/// For a number that is too long for a spreadsheet, whether the digits that it would lose are zeros.
#[inline]
pub(super) fn ends_in_zeros(text: &[u8]) -> Option<bool> {
    (text.len() > KEPT_DIGITS && text.iter().all(u8::is_ascii_digit))
        .then(|| text[KEPT_DIGITS..].iter().all(|digit| *digit == b'0'))
}

/// Whether a spreadsheet would run this cell, or drop its first character.
pub(super) fn is_formula(cell: &[u8]) -> bool {
    let is_signed =
        |rest| str::from_utf8(rest).is_ok_and(|rest| rest.split(['.', ',']).all(is_digits));
    match cell.trim_ascii_start() {
        _ if matches!(cell, [b'\t' | b'\r' | b'\'', ..]) => true,
        [b'-', rest @ ..] => !is_signed(rest),
        text => matches!(text, [b'=' | b'+' | b'@', ..]),
    }
}

/// Whether a spreadsheet would take this cell for a number, date or truth value, and save it otherwise.
pub(super) fn would_change(cell: &[u8]) -> bool {
    let Ok(text) = str::from_utf8(cell) else { return false };
    if ["true", "false"].iter().any(|word| text.eq_ignore_ascii_case(word)) {
        return text != text.to_uppercase();
    }
    let unsigned = text.strip_prefix('-').unwrap_or(text);
    let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, "1"));
    let is_plain = is_digits(whole)
        && is_digits(fraction)
        && (whole == "0" || !whole.starts_with('0'))
        && !fraction.ends_with('0')
        && unsigned.len() <= SHOWN_DIGITS;
    let mut words =
        text.split(|letter: char| !letter.is_alphabetic()).filter(|word| !word.is_empty());
    let is_known = |word: &str| {
        is_month(word)
            || ["e", "t", "z", "am", "pm"].iter().any(|other| word.eq_ignore_ascii_case(other))
    };
    !is_plain
        && text.bytes().any(|byte| byte.is_ascii_digit())
        && words.all(is_known)
        && !text.contains(['{', '[', '_', '@', '#'])
}

/// Whether it is an amount such as `12.50`, which stays the same number however it is saved.
pub(super) fn is_amount(cell: &[u8]) -> bool {
    let text = str::from_utf8(cell.strip_prefix(b"-").unwrap_or(cell)).unwrap_or_default();
    text.split_once(['.', ',']).is_some_and(|(whole, fraction)| {
        is_digits(whole)
            && is_digits(fraction)
            && (whole == "0" || !whole.starts_with('0'))
            && fraction.len() <= 2
            && text.len() <= SHOWN_DIGITS
    })
}

fn is_digits(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

fn is_month(word: &str) -> bool {
    word.len() >= 3
        && MONTHS.iter().any(|month| {
            month.get(..word.len()).is_some_and(|start| start.eq_ignore_ascii_case(word))
        })
}
