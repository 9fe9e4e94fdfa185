//! Tables: CSV, TSV and JSON Lines of objects, whose rows become commands through templates.

mod delimited;
mod excerpt;
mod header;
mod numbers;
mod objects;
mod reader;
mod repeated_ids;
mod spreadsheet;
#[cfg(test)]
mod tests;

pub use excerpt::write_excerpt;
pub use reader::{FilledRow, TableReader};
pub(super) use repeated_ids::RepeatedIds;
use verdis::Batch;
use verdis::template::{Argument, CommandTemplate, Template};

use crate::Error;

/// A quote that is never closed would otherwise take the rest of the file into memory.
const MAX_ROW_BYTES: usize = 16 << 20;

/// What to send for each row.
#[derive(Clone, Debug)]
pub struct Table {
    /// Each template comes with the places of its own names among `names`.
    commands: Vec<(CommandTemplate, Vec<usize>)>,
    id: Option<(Template, Vec<usize>)>,
    names: Vec<Name>,
}

/// A column, or a path into the JSON that a column holds.
#[derive(Clone, Debug)]
struct Name {
    text: String,
    /// It is part of a key or of the id, so a wrong spelling would go unnoticed.
    identifies: bool,
}

impl Table {
    pub fn new(commands: &[String], id: Option<&str>) -> Result<Self, Error> {
        let refuse = |flag, error| Error::refused(format_args!("{flag}: {error}"));
        let mut table = Self { commands: Vec::new(), id: None, names: Vec::new() };
        for text in commands {
            let template =
                CommandTemplate::parse(text).map_err(|error| refuse("--command", error))?;
            sample(&template).check().map_err(|error| refuse("--command", error))?;
            let places = table.add_names(template.names());
            for name in keys(&template).flat_map(Argument::names) {
                table.names[places[name]].identifies = true;
            }
            table.commands.push((template, places));
        }
        if table.names.is_empty() {
            return Err(Error::refused("--command names no column; write one as {{name}}"));
        }
        if let Some(text) = id {
            let template = Template::parse(text).map_err(|error| refuse("--id", error))?;
            let places = table.add_names(template.names());
            if places.is_empty() {
                return Err(Error::refused(
                    "--id names no column, so every row would have the same id; write one as {{name}}",
                ));
            }
            places.iter().for_each(|&place| table.names[place].identifies = true);
            table.id = Some((template, places));
        }
        Ok(table)
    }

    pub fn has_ids(&self) -> bool {
        self.id.is_some()
    }

    /// The templates in one spelling, so that other quotes or spaces do not make another job.
    pub(super) fn canonical(&self, with_id: bool) -> Vec<Vec<Vec<u8>>> {
        let placeholder = |places: &[usize], name: usize| {
            Ok::<_, std::convert::Infallible>(format!(
                "{{{{{}}}}}",
                self.names[places[name]].text.to_lowercase()
            ))
        };
        let mut all = Vec::new();
        for (template, places) in &self.commands {
            let mut words = vec![Vec::new(); template.arguments().len()];
            for (word, argument) in words.iter_mut().zip(template.arguments()) {
                let Ok(()) = argument.fill(word, |name| placeholder(places, name));
            }
            words[0].make_ascii_uppercase();
            all.push(words);
        }
        if let Some((template, places)) = self.id.as_ref().filter(|_| with_id) {
            let mut id = Vec::new();
            let Ok(()) = template.fill(&mut id, |name| placeholder(places, name));
            all.push(vec![id]);
        }
        all
    }

    fn add_names(&mut self, names: &[String]) -> Vec<usize> {
        let place = |text: &String| {
            self.names.iter().position(|name| name.text == *text).unwrap_or_else(|| {
                self.names.push(Name { text: text.clone(), identifies: false });
                self.names.len() - 1
            })
        };
        names.iter().map(place).collect()
    }
}

impl Name {
    /// The ways to read it as a column and a path, the longest column first.
    fn readings(&self) -> impl Iterator<Item = (&str, Option<&str>)> {
        let paths = self
            .text
            .rmatch_indices('.')
            .map(|(dot, _)| (&self.text[..dot], Some(&self.text[dot + 1..])));
        std::iter::once((self.text.as_str(), None)).chain(paths)
    }
}

/// Column names match in any letter case, and without the spaces around them.
fn is_same_name(one: &str, other: &str) -> bool {
    let letters = |text| str::trim(text).chars().flat_map(char::to_lowercase);
    one == other || letters(one).eq(letters(other))
}

/// The command with a stand-in for each value, which shows whether any row could be sent.
fn sample(template: &CommandTemplate) -> Batch {
    let mut batch = Batch::new();
    batch.push_arguments(template.arguments().map(|word| word.literal().unwrap_or(b"1")));
    batch
}

/// The arguments that are keys, as far as that is known without a server.
fn keys(template: &CommandTemplate) -> impl Iterator<Item = Argument<'_>> {
    let word =
        |index| template.arguments().nth(index).and_then(Argument::literal).unwrap_or_default();
    let (first, count, step) = match word(0).to_ascii_uppercase().as_slice() {
        b"EVAL" | b"EVALSHA" | b"FCALL" => {
            (3, str::from_utf8(word(2)).ok().and_then(|count| count.parse().ok()).unwrap_or(0), 1)
        }
        b"DEL" | b"UNLINK" | b"TOUCH" => (1, usize::MAX, 1),
        b"MSET" | b"MSETNX" => (1, usize::MAX, 2),
        b"RENAME" | b"RENAMENX" | b"COPY" | b"SMOVE" | b"LMOVE" | b"RPOPLPUSH" => (1, 2, 1),
        b"XGROUP" => (2, 1, 1),
        _ => (1, 1, 1),
    };
    template.arguments().skip(first).step_by(step).take(count)
}
