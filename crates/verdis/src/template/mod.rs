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
pub(crate) mod parts;
#[cfg(test)]
mod tests;

use std::fmt;
use std::str::FromStr;

use self::parts::Piece;
use crate::verdict::Error;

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
        let mut names = Vec::new();
        let words = parse::words(text)?;
        let arguments = words.iter().map(|word| parse::pieces(word, &mut names));
        let template = Self { arguments: arguments.collect::<Result<_, _>>()?, names };
        parse::check_code(&template).map(|()| template)
    }
}

impl FromStr for CommandTemplate {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        Self::parse(text)
    }
}

// The text around the names can hold a secret, so `Debug` leaves it out.

impl fmt::Debug for CommandTemplate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CommandTemplate").field("names", &self.names).finish_non_exhaustive()
    }
}
