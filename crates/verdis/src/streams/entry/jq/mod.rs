//! Filters in jq's language, which the jaq crates parse and run. No I/O.
//!
//! `rewrite` changes the parsed expression so that it reads only what it needs of the entry, and
//! counts its work. `natives` has the functions that the changed expression calls for that.

mod input;
mod natives;
mod regex;
mod rewrite;
#[cfg(test)]
mod tests;

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::str::FromStr;
use std::sync::Arc;

use jaq_core::load::lex::Token;
use jaq_core::load::parse::{Def, Term};
use jaq_core::load::{self, Arena, File, Lexer, Loader, Parser};
use jaq_core::{Compiler, Ctx, ValT, Vars};
use jaq_json::Val;

use self::natives::{OnEntry, Run};
use self::rewrite::Rewriter;
use super::{Entry, SinkError};
use crate::verdict::Error;

const MAX_BYTES: usize = 16 << 10;
/// jaq's parser recurses at every bracket, before any nesting can be measured.
const PARSER_STACK_BYTES: usize = 128 << 20;

const MORE_FUNCTIONS: &str = include_str!("functions.jq");

/// A jq expression that chooses entries, for [`Replay::filter_jq`](crate::replay::Replay::filter_jq).
///
/// Its input is an object of the entry's fields, in which a field that holds a JSON object or array is
/// that value. An entry is wanted if the expression gives anything but `false` and `null`.
///
/// ```
/// use verdis::replay::Jq;
///
/// Jq::parse(r#".payload.type == "refund" or .payload.cents > 10000"#)?;
/// # Ok::<(), verdis::Error>(())
/// ```
///
/// Unlike in jq, text that is a number compares and calculates as one, because every field is text.
/// An entry fails if the expression raises an error on it, or does far more work than its size explains.
#[derive(Clone)]
pub struct Jq(Arc<Program>);

struct Program {
    text: String,
    code: jaq_core::Filter<OnEntry>,
    /// The keys of each path that the expression follows from the entry, such as `.payload.type`.
    paths: Vec<Vec<String>>,
}

impl Jq {
    /// Compiles an expression.
    ///
    /// # Errors
    /// If it is not valid jq, is over 16 KiB or nested too deeply, assigns, or has a part that could
    /// loop for ever or choose differently in another run, such as `def`, `repeat` or `now`.
    pub fn parse(text: &str) -> Result<Self, Error> {
        if text.len() > MAX_BYTES {
            return Err(Error::invalid("a filter can have at most 16 KiB"));
        }
        let text = text.trim_start_matches('\u{feff}').trim().to_owned();
        let thread = std::thread::Builder::new().stack_size(PARSER_STACK_BYTES);
        let compiled = thread.spawn(move || compile(&text)).map_err(Error::invalid)?.join();
        let program = compiled.unwrap_or_else(|_| Err("it cannot be compiled".to_owned()));
        program.map(|program| Self(Arc::new(program))).map_err(Error::invalid)
    }

    pub(crate) fn text(&self) -> &str {
        &self.0.text
    }

    /// The fields and paths that it names, as [`Entry::lookup`] takes them.
    pub(crate) fn names(&self) -> impl Iterator<Item = String> {
        self.0.paths.iter().filter_map(|keys| input::name_of(keys))
    }

    pub(crate) fn wants(&self, entry: &Entry) -> Result<bool, SinkError> {
        let Program { code, paths, .. } = &*self.0;
        let run = Run::new(&code.lut, paths, entry);
        let evaluate = || {
            let context = Ctx::<OnEntry>::new(&run, Vars::new([]));
            for output in code.id.run((context, Val::Null)) {
                if output.map_err(|exception| run.explain(exception))?.as_bool() {
                    return Ok(true);
                }
            }
            Ok(false)
        };
        // jaq can panic on odd values, as when it sorts NaN.
        catch_unwind(AssertUnwindSafe(evaluate))
            .unwrap_or_else(|_| Err(SinkError::new("the filter cannot be evaluated on it")))
    }
}

fn compile(text: &str) -> Result<Program, String> {
    let arena = Arena::default();
    let mut rewriter = Rewriter::new(&arena);
    let body = rewriter.rewrite(read(text)?)?;
    let more = load::parse(MORE_FUNCTIONS, |parser| parser.defs()).unwrap_or_default();
    // The loader takes its main program only as text, so the changed one goes in as a definition.
    let main = Def { name: "verdis_filter", args: Vec::new(), body };
    let builtin = jaq_core::defs().chain(jaq_std::defs()).chain(jaq_json::defs());
    let definitions = Vec::from_iter(builtin).into_iter().chain(more).chain([main]);
    let modules = Loader::new(definitions)
        .load(&arena, File { code: "verdis_filter", path: () })
        .map_err(|_| "it cannot be compiled")?;
    let code =
        Compiler::default().with_funs(natives::all()).compile(modules).map_err(|errors| {
            match errors.iter().flat_map(|(_, errors)| errors).next() {
                Some((name, jaq_core::compile::Undefined::Filter(0))) => format!(
                    "there is no function {name}; write a field as .{name}, and text as \"{name}\""
                ),
                Some((name, jaq_core::compile::Undefined::Filter(count))) => {
                    format!("there is no function {name}/{count}")
                }
                Some((name, kind)) => format!("there is no {} {name}", kind.as_str()),
                None => "it cannot be compiled".to_owned(),
            }
        })?;
    Ok(Program { text: text.to_owned(), code, paths: rewriter.into_paths() })
}

fn read(text: &str) -> Result<Term<&str>, String> {
    let misread = |first: Option<(&str, &str)>| {
        let (expected, found) = first.unwrap_or(("term", ""));
        let place = match found.chars().take(20).collect::<String>() {
            start if start.is_empty() => "the end".to_owned(),
            start => format!("`{}`", start.replace(char::is_control, " ")),
        };
        let hint = match found.chars().next() {
            Some('\'') => "; text goes in double quotes",
            Some('&') => "; write and",
            _ => "",
        };
        format!("it is not valid jq: expected {expected} at {place}{hint}")
    };
    let tokens = Lexer::new(text).lex().map_err(|errors| {
        misread(errors.first().map(|(expected, found)| (expected.as_str(), *found)))
    })?;
    Parser::new(&tokens).parse(|parser| parser.term()).map_err(|errors| {
        misread(
            errors.first().map(|(expected, found)| {
                (expected.as_str(), found.map_or("", |Token(text, _)| *text))
            }),
        )
    })
}

impl FromStr for Jq {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        Self::parse(text)
    }
}

impl fmt::Debug for Jq {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Jq").field("paths", &self.0.paths).finish_non_exhaustive()
    }
}
