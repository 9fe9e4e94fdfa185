//! Regular expressions that know Unicode, as jq's do. In jaq's own, `\w` and case are ASCII's.

use std::cell::RefCell;
use std::rc::Rc;

use jaq_core::Error;
use jaq_json::Val;
use jaq_std::ValT;
use regex_automata::meta::Regex;
use regex_automata::util::captures::Captures;
use regex_automata::util::syntax;

/// Compiling takes far longer than a search, so each thread keeps so many of the latest.
const KEPT: usize = 32;
/// A pattern can come from an entry.
const MAX_PATTERN_BYTES: usize = 16 << 10;
const MAX_COMPILED_BYTES: usize = 4 << 20;

thread_local! {
    static COMPILED: RefCell<Vec<(String, String, Rc<Regex>)>> = const { RefCell::new(Vec::new()) };
}

/// What a search gives: the matches, the text between them, or both in turn.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Parts {
    Matches,
    Between,
    Both,
}

/// The error says what is wrong, and quotes no part of the pattern.
pub(super) fn compile(pattern: &str, flags: &str) -> Result<Regex, String> {
    if !flags.chars().all(|flag| "gnimslxp".contains(flag)) {
        return Err("its flags can be g, i, l, m, n, p, s and x".to_owned());
    }
    if pattern.len() > MAX_PATTERN_BYTES {
        return Err("it is too large".to_owned());
    }
    let syntax = syntax::Config::new()
        .case_insensitive(flags.contains('i'))
        .multi_line(flags.contains(['m', 'p']))
        .dot_matches_new_line(flags.contains(['s', 'p']))
        .swap_greed(flags.contains('l'))
        .ignore_whitespace(flags.contains('x'))
        .nest_limit(50);
    let limit = Regex::config().nfa_size_limit(Some(MAX_COMPILED_BYTES));
    Regex::builder().configure(limit).syntax(syntax).build(pattern).map_err(|error| {
        let text = error.syntax_error().map(ToString::to_string).unwrap_or_default();
        text.rsplit_once("error: ").map_or("it is too large", |parts| parts.1).to_owned()
    })
}

fn compiled(pattern: &str, flags: &str) -> Result<Rc<Regex>, String> {
    COMPILED.with_borrow_mut(|kept| {
        if let Some(found) = kept.iter().find(|kept| kept.0 == pattern && kept.1 == flags) {
            return Ok(found.2.clone());
        }
        let regex = Rc::new(compile(pattern, flags)?);
        kept.truncate(KEPT - 1);
        kept.insert(0, (pattern.to_owned(), flags.to_owned(), regex.clone()));
        Ok(regex)
    })
}

/// Gives what jaq's definitions of `test`, `match`, `sub` and the like expect.
pub(super) fn search(
    value: &Val,
    pattern: &Val,
    flags: &Val,
    parts: Parts,
) -> Result<Val, Error<Val>> {
    let text =
        |value| Ok::<_, Error<Val>>(String::from_utf8_lossy(ValT::try_as_utf8_bytes(value)?));
    let flags = if matches!(flags, Val::Null) { "".into() } else { text(flags)? };
    let regex = compiled(&text(pattern)?, &flags)
        .map_err(|why| Error::str(format_args!("invalid regex: {why}")))?;
    let haystack = text(value)?;
    let piece = |start: usize, end: usize| haystack.get(start..end).unwrap_or_default();
    let found = regex
        .captures_iter(&*haystack)
        .filter_map(|groups| Some((groups.get_match()?, groups)))
        .filter(|(whole, _)| !(whole.is_empty() && flags.contains('n')))
        .take(if flags.contains('g') { usize::MAX } else { 1 });
    let (mut values, mut end, mut characters) = (Vec::new(), 0, 0);
    for (whole, groups) in found {
        characters += piece(end, whole.start()).chars().count();
        if parts != Parts::Matches {
            values.push(Val::from(piece(end, whole.start()).to_owned()));
        }
        let matched = piece(whole.start(), whole.end());
        if parts != Parts::Between {
            values.push(describe(&groups, matched, whole.start(), characters));
        }
        characters += matched.chars().count();
        end = whole.end();
    }
    if parts != Parts::Matches {
        values.push(Val::from(piece(end, haystack.len()).to_owned()));
    }
    Ok(values.into_iter().collect())
}

/// An object for each group of a match, which starts after so many `bytes` and `characters`.
fn describe(groups: &Captures, matched: &str, bytes: usize, characters: usize) -> Val {
    let names = groups.group_info().pattern_names(regex_automata::PatternID::ZERO);
    let objects = groups.iter().zip(names).filter_map(|(span, name)| {
        let (start, end) = (span?.start.checked_sub(bytes)?, span?.end.checked_sub(bytes)?);
        let (before, text) = (matched.get(..start)?, matched.get(start..end)?);
        let members = [
            ("offset", Val::from(characters + before.chars().count())),
            ("length", Val::from(text.chars().count())),
            ("string", Val::from(text.to_owned())),
        ];
        let name = name.map(|name| ("name", Val::from(name.to_owned())));
        let members = members.into_iter().chain(name);
        Some(Val::obj(members.map(|(key, value)| (Val::from(key.to_owned()), value)).collect()))
    });
    objects.collect()
}
