//! The parts of templates, for the sinks and jobs that fill them.

use super::{CommandTemplate, parse};
use crate::verdict::Error;

/// Stands for the key of each entry's own stream.
pub const OWN_STREAM: &[u8] = b"{{_stream}}";

#[derive(Clone, PartialEq, Eq)]
pub(super) enum Piece {
    Text(Vec<u8>),
    /// An index into the template's names.
    Name(usize),
}

/// One string with `{{name}}` in it. Spaces and quotes are part of the text.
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
        let mut names = Vec::new();
        let pieces = parse::pieces(text.as_bytes(), &mut names)?;
        Ok(Self { pieces, names })
    }

    /// Its names, each once, in the order of their first use.
    #[must_use]
    pub fn names(&self) -> &[String] {
        &self.names
    }

    /// The whole text, to be filled.
    #[must_use]
    pub fn text(&self) -> Argument<'_> {
        Argument(&self.pieces)
    }
}

/// What a [`CommandTemplate`] is made of.
pub trait TemplateParts {
    /// The names in all its arguments, each once, in the order of their first use.
    fn names(&self) -> &[String];

    /// Its arguments. The first is the command's name.
    fn arguments(&self) -> impl ExactSizeIterator<Item = Argument<'_>> + Clone;

    /// If it is an XADD, the key: one that is written out, or [`OWN_STREAM`].
    fn appends_to(&self) -> Option<&[u8]> {
        let mut arguments = self.arguments();
        arguments.next()?.literal().filter(|name| name.eq_ignore_ascii_case(b"XADD"))?;
        match arguments.next()? {
            Argument([Piece::Name(name)]) if self.names()[*name] == "_stream" => Some(OWN_STREAM),
            key => key.literal(),
        }
    }
}

impl TemplateParts for CommandTemplate {
    fn names(&self) -> &[String] {
        &self.names
    }

    fn arguments(&self) -> impl ExactSizeIterator<Item = Argument<'_>> + Clone {
        self.arguments.iter().map(|pieces| Argument(pieces))
    }
}

/// One argument of a [`CommandTemplate`], or all of a [`Template`].
#[derive(Clone, Copy)]
pub struct Argument<'a>(pub(super) &'a [Piece]);

impl<'a> Argument<'a> {
    /// Appends the argument to `out`. `value` gets an index into [`TemplateParts::names`].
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

    /// The names in it, as indexes into [`TemplateParts::names`].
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
