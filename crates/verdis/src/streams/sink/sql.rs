//! What the SQL sinks share: the statements that run for each entry, and how `:name` is bound.

#[cfg(feature = "sqlite")]
pub(super) mod comparisons;
mod statements;

use std::borrow::Cow;
use std::ops::Range;

use crate::streams::entry::{Entry, SinkError};

pub(super) use self::statements::Dialect;

/// A COMMIT would separate a page's effects from its checkpoint.
pub(super) const TRANSACTION_VERBS: [&str; 7] =
    ["begin", "start", "commit", "end", "rollback", "savepoint", "release"];
pub(super) const IN_A_TRANSACTION: &str =
    "an entry's statements are in a transaction already, so leave out BEGIN, COMMIT and the like";

/// How a message names one of `count` statements.
pub(super) fn which(index: usize, count: usize) -> String {
    if count == 1 { "the statement".to_owned() } else { format!("statement {}", index + 1) }
}

/// The statements that run for each entry.
#[derive(Clone, Debug, Default)]
pub(super) struct Statements {
    /// Each one's text as the database takes it, and which of `names` are its parameters.
    pub(super) list: Vec<(String, Range<usize>)>,
    pub(super) names: Vec<String>,
    /// The names that an entry may lack.
    pub(super) optional: Vec<String>,
    ever_bound: Vec<bool>,
}

/// A value for each parameter. `None` is NULL.
pub(super) type Values<'a> = Vec<Option<Cow<'a, [u8]>>>;

impl Statements {
    pub(super) fn push(&mut self, text: String, names: Vec<String>) {
        let start = self.names.len();
        self.names.extend(names);
        self.list.push((text, start..self.names.len()));
    }

    /// A missing value fails the entry, since a misspelt name would otherwise write NULL everywhere.
    pub(super) fn value<'a>(
        &self,
        entry: &'a Entry,
        name: &String,
    ) -> Result<Option<Cow<'a, [u8]>>, SinkError> {
        match entry.parameter(name)? {
            None if !self.optional.contains(name) => Err(SinkError::new(format_args!(
                "it has no value for {}, which is not declared optional",
                name.escape_debug()
            ))),
            value => Ok(value),
        }
    }

    pub(super) fn values<'a>(&mut self, entry: &'a Entry) -> Result<Values<'a>, SinkError> {
        let values: Values<'a> =
            self.names.iter().map(|name| self.value(entry, name)).collect::<Result<_, _>>()?;
        self.ever_bound.resize(values.len(), false);
        self.ever_bound.iter_mut().zip(&values).for_each(|(ever, value)| *ever |= value.is_some());
        Ok(values)
    }

    #[cfg(feature = "postgres")]
    pub(super) fn preview(&self, entry: &Entry) -> Result<(), SinkError> {
        self.names.iter().try_for_each(|name| self.value(entry, name).map(drop))
    }

    pub(super) fn never_bound(&self) -> impl Iterator<Item = &str> {
        let unbound = self.names.iter().zip(&self.ever_bound).filter(|(_, ever)| !**ever);
        std::collections::BTreeSet::from_iter(unbound.map(|(name, _)| name.as_str())).into_iter()
    }
}
