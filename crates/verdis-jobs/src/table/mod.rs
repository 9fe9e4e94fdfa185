//! Tables: CSV, TSV, sheets and JSON objects, whose rows become commands through templates.

mod array;
mod command;
mod delimited;
mod doubtful;
mod excerpt;
mod filled;
mod header;
mod numbers;
mod objects;
mod reader;
mod repeated_ids;
mod spreadsheet;
#[cfg(test)]
mod tests;
mod values;

pub use filled::FilledRow;
pub use reader::{Findings, TableReader};
use repeated_ids::RepeatedIds;
use verdis::internal::{Template, TemplateParts};
use verdis::template::CommandTemplate;

use self::command::RowCommand;
use crate::Error;

/// A quote that is never closed would otherwise take the rest of the file into memory.
const MAX_ROW_BYTES: usize = 16 << 20;

/// What to send for each row.
#[derive(Default)]
pub struct Table {
    commands: Vec<RowCommand>,
    /// It comes with the places of its own names among `names`.
    id: Option<(Template, Vec<usize>)>,
    names: Vec<Name>,
    layout: Layout,
    /// An empty cell is bad and a wrong number is not, as in the release that began this table.
    pub(super) has_earlier_rules: bool,
}

/// What the file cannot say of itself.
#[derive(Clone, Copy, Debug, Default)]
pub struct Layout {
    /// The first row is data, and the columns are known by their numbers.
    pub has_no_header: bool,
    pub separator: Option<u8>,
}

/// A column, a path into the JSON that a column holds, or a list such as `*` or `tags.*`.
#[derive(Default)]
struct Name {
    text: String,
    /// It is part of a key or of the id, so a wrong spelling would go unnoticed.
    identifies: bool,
    /// In a list of keys, the step from one to the next.
    key_step: usize,
    /// It names a key that is only read, so it must not be empty.
    is_required: bool,
}

impl Table {
    pub fn new(commands: &[String], id: Option<&str>) -> Result<Self, Error> {
        let refuse = |flag, error: String| Error::refused(format_args!("{flag}: {error}"));
        let mut table = Self::default();
        for text in commands {
            let template = CommandTemplate::parse(text)
                .map_err(|error| refuse("--command", error.to_string()))?;
            let places = table.add_names(template.names());
            let command = RowCommand::new(template, places, &mut table.names);
            table.commands.push(command.map_err(|error| refuse("--command", error))?);
        }
        if table.names.is_empty() {
            return Err(Error::refused("--command names no column; write one as {{name}}"));
        }
        if let Some(text) = id {
            let template =
                Template::parse(text).map_err(|error| refuse("--id", error.to_string()))?;
            let places = table.add_names(template.names());
            if places.is_empty() {
                return Err(Error::refused(
                    "--id names no column, so every row would have the same id; write one as {{name}}",
                ));
            } else if places.iter().any(|&place| table.names[place].is_list()) {
                return Err(Error::refused(
                    "--id is one text, so it cannot hold a list such as {{*}}; name its columns",
                ));
            }
            places.iter().for_each(|&place| table.names[place].identifies = true);
            table.id = Some((template, places));
        }
        Ok(table)
    }

    pub fn with_layout(self, layout: Layout) -> Result<Self, Error> {
        let is_named = |name: &&Name| !name.is_whole_row() && name.position().is_none();
        match self.names.iter().find(is_named).filter(|_| layout.has_no_header) {
            Some(name) => Err(Error::refused(format_args!(
                "with --no-header no column is called `{}`; write them as {{{{1}}}}, {{{{2}}}} and so on",
                name.text
            ))),
            None => Ok(Self { layout, ..self }),
        }
    }

    pub fn has_ids(&self) -> bool {
        self.id.is_some()
    }

    /// The templates in one spelling, so that other quotes or spaces do not make another job.
    pub(super) fn canonical(&self, with_id: bool) -> Vec<Vec<Vec<u8>>> {
        let placeholder = |places: &[usize], name: usize| {
            let name = self.names[places[name]].text.to_lowercase();
            Ok::<_, std::convert::Infallible>(format!("{{{{{name}}}}}"))
        };
        let mut all = Vec::new();
        for RowCommand { template, places, .. } in &self.commands {
            let mut words = vec![Vec::new(); template.arguments().len()];
            for (word, argument) in words.iter_mut().zip(template.arguments()) {
                let Ok(()) = argument.fill(word, |name| placeholder(places, name));
            }
            words[0].make_ascii_uppercase();
            all.push(words);
        }
        if let Some((template, places)) = self.id.as_ref().filter(|_| with_id) {
            let mut id = Vec::new();
            let Ok(()) = template.text().fill(&mut id, |name| placeholder(places, name));
            all.push(vec![id]);
        }
        // The same file and templates give other commands under these.
        if self.layout.has_no_header {
            all.push(vec![b"--no-header".to_vec()]);
        }
        if let Some(separator) = self.layout.separator {
            all.push(vec![b"--separator".to_vec(), vec![separator]]);
        }
        all
    }

    fn add_names(&mut self, names: &[String]) -> Vec<usize> {
        let place = |text: &String| {
            self.names.iter().position(|name| name.text == *text).unwrap_or_else(|| {
                self.names.push(Name { text: text.clone(), key_step: 1, ..Name::default() });
                self.names.len() - 1
            })
        };
        names.iter().map(place).collect()
    }
}

impl Name {
    fn is_whole_row(&self) -> bool {
        self.text == "*"
    }

    /// Whether it stands for any number of arguments.
    fn is_list(&self) -> bool {
        self.is_whole_row() || self.text.ends_with(".*")
    }

    /// Its column's number, if it is written as one.
    fn position(&self) -> Option<usize> {
        let number: u16 = self.text.split('.').next()?.parse().ok()?;
        (number > 0).then_some(number.into())
    }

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
