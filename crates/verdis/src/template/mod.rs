//! Commands with `{{name}}` in them, to be filled from a stream's entry.
//!
//! ```no_run
//! # async fn example(client: verdis::Client) -> Result<(), verdis::Error> {
//! use verdis::template::CommandTemplate;
//!
//! let template = CommandTemplate::parse("HINCRBY balance:{{{user}}} cents {{amount}}")?;
//! client.replay("verdis-demo:orders", ..).job("balances").run(client.template_sink([template])).await?;
//! # Ok(()) }
//! ```

mod parse;
#[cfg(test)]
mod tests;

use std::fmt;
use std::str::FromStr;

use crate::verdict::Error;

/// Stands for the key of each entry's own stream.
#[doc(hidden)]
pub const OWN_STREAM: &[u8] = b"{{_stream}}";

#[derive(Clone, PartialEq, Eq)]
enum Piece {
    Text(Vec<u8>),
    /// An index into the template's names.
    Name(usize),
}

/// One string with `{{name}}` in it. Spaces and quotes are part of the text.
#[doc(hidden)]
#[derive(Clone, PartialEq, Eq)]
pub struct Template {
    pieces: Vec<Piece>,
    names: Vec<String>,
}

impl Template {
    /// Reads a template such as `fix-{{day}}-{{ref}}`.
    ///
    /// # Errors
    /// If a `{{` is not closed, or holds no name.
    pub fn parse(text: &str) -> Result<Self, Error> {
        let mut names = parse::Names::default();
        let pieces = parse::pieces(text.as_bytes(), &mut names)?;
        Ok(Self { pieces, names: names.into_list() })
    }

    /// Its names, each once, in the order of their first use.
    #[must_use]
    pub fn names(&self) -> &[String] {
        &self.names
    }

    /// Appends the text to `out`. `value` gets an index into [`names`](Self::names).
    ///
    /// # Errors
    /// The first that `value` returns. Part of the text may have been appended by then.
    pub fn fill<V: AsRef<[u8]>, E>(
        &self,
        out: &mut Vec<u8>,
        value: impl FnMut(usize) -> Result<V, E>,
    ) -> Result<(), E> {
        Argument(&self.pieces).fill(out, value)
    }
}

/// One command with `{{name}}` in its arguments.
///
/// It is split into arguments first, with the quotes of redis-cli, and filled afterwards. So a value
/// never becomes a second argument or command. `{{{name}}}` is the value as a hash tag.
#[derive(Clone, PartialEq, Eq)]
pub struct CommandTemplate {
    arguments: Vec<Vec<Piece>>,
    names: Vec<String>,
}

impl CommandTemplate {
    /// Reads a template such as `HINCRBY balance:{{user}} cents {{amount}}`.
    ///
    /// # Errors
    /// If it is empty or looks like several commands, if a quote or `{{` is not closed, or if a value
    /// would be run as code: as the command's name, or as part of a script.
    pub fn parse(text: &str) -> Result<Self, Error> {
        let mut names = parse::Names::default();
        let words = parse::words(text)?;
        let arguments = words.iter().map(|word| parse::pieces(word, &mut names));
        let template =
            Self { arguments: arguments.collect::<Result<_, _>>()?, names: names.into_list() };
        parse::check_code(&template).map(|()| template)
    }

    /// The names in all its arguments, each once, in the order of their first use.
    #[doc(hidden)]
    #[must_use]
    pub fn names(&self) -> &[String] {
        &self.names
    }

    /// Its arguments. The first is the command's name.
    #[doc(hidden)]
    pub fn arguments(&self) -> impl ExactSizeIterator<Item = Argument<'_>> + Clone {
        self.arguments.iter().map(|pieces| Argument(pieces))
    }

    /// If it is an XADD, the key: one that is written out, or [`OWN_STREAM`].
    #[doc(hidden)]
    #[must_use]
    pub fn appends_to(&self) -> Option<&[u8]> {
        let mut arguments = self.arguments();
        arguments.next()?.literal().filter(|name| name.eq_ignore_ascii_case(b"XADD"))?;
        match arguments.next()? {
            Argument([Piece::Name(name)]) if self.names[*name] == "_stream" => Some(OWN_STREAM),
            key => key.literal(),
        }
    }
}

/// One argument of a [`CommandTemplate`].
#[doc(hidden)]
#[derive(Clone, Copy)]
pub struct Argument<'a>(&'a [Piece]);

impl<'a> Argument<'a> {
    /// Appends the argument to `out`. `value` gets an index into [`CommandTemplate::names`].
    ///
    /// # Errors
    /// The first that `value` returns. Part of the argument may have been appended by then.
    #[inline]
    pub fn fill<V: AsRef<[u8]>, E>(
        self,
        out: &mut Vec<u8>,
        mut value: impl FnMut(usize) -> Result<V, E>,
    ) -> Result<(), E> {
        for piece in self.0 {
            match piece {
                Piece::Text(text) => out.extend_from_slice(text),
                Piece::Name(name) => out.extend_from_slice(value(*name)?.as_ref()),
            }
        }
        Ok(())
    }

    /// The names in it, as indexes into [`CommandTemplate::names`].
    pub fn names(self) -> impl Iterator<Item = usize> + use<'a> {
        self.0.iter().filter_map(|piece| match piece {
            Piece::Text(_) => None,
            Piece::Name(name) => Some(*name),
        })
    }

    /// Its text, if there is no name in it.
    #[must_use]
    pub fn literal(self) -> Option<&'a [u8]> {
        match self.0 {
            [] => Some(b""),
            [Piece::Text(text)] => Some(text),
            _ => None,
        }
    }
}

impl FromStr for Template {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        Self::parse(text)
    }
}

impl FromStr for CommandTemplate {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        Self::parse(text)
    }
}

// The text around the names can hold a secret, so `Debug` leaves it out.

impl fmt::Debug for Template {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Template").field("names", &self.names).finish_non_exhaustive()
    }
}

impl fmt::Debug for CommandTemplate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CommandTemplate").field("names", &self.names).finish_non_exhaustive()
    }
}

impl fmt::Debug for Argument<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Argument").finish_non_exhaustive()
    }
}
