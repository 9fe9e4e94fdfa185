//! Finds the commands that set an expiry time which has passed, as those of an old append-only file do.

use verdis::Arguments;

/// The time, in milliseconds since 1970, at which this command lets its key or field expire.
pub(crate) fn expires_at(mut arguments: Arguments<'_>) -> Option<u64> {
    let name = arguments.next()?;
    let is = |word: &[u8], names: &[&str]| {
        names.iter().any(|name| word.eq_ignore_ascii_case(name.as_bytes()))
    };
    let number = |word: &[u8]| str::from_utf8(word).ok()?.parse::<u64>().ok();
    let (time, unit) = if is(name, &["PEXPIREAT", "HPEXPIREAT"]) {
        (arguments.nth(1)?, 1)
    } else if is(name, &["EXPIREAT", "HEXPIREAT"]) {
        (arguments.nth(1)?, 1000)
    } else if is(name, &["RESTORE"]) && arguments.clone().skip(3).any(|word| is(word, &["ABSTTL"]))
    {
        (arguments.nth(1)?, 1)
    } else if is(name, &["SET", "GETEX", "HSETEX", "MSETEX"]) {
        arguments.nth(usize::from(is(name, &["SET"])))?;
        let option = arguments.find(|word| is(word, &["PXAT", "EXAT"]))?;
        (arguments.next()?, if is(option, &["PXAT"]) { 1 } else { 1000 })
    } else {
        return None;
    };
    number(time).filter(|time| *time > 0)?.checked_mul(unit)
}
