//! A row's commands, made of the templates and its values.

use std::convert::Infallible;
use std::ops::Range;

use super::command::RowCommand;
use super::numbers::Kind;
use super::values::{Pieces, Values};
use super::{Name, Table};
use verdis::internal::TemplateParts;

/// A row's commands and id. Its buffers are reused for the next.
#[derive(Debug, Default)]
pub struct FilledRow {
    pub line: u64,
    arguments: Pieces,
    /// Each command's template, and which of the arguments it has.
    commands: Vec<(usize, Range<usize>)>,
    pub(super) id: Vec<u8>,
}

impl FilledRow {
    /// The arguments of each command.
    pub fn commands(&self) -> impl ExactSizeIterator<Item = impl ExactSizeIterator<Item = &[u8]>> {
        let words = |(_, places): &(usize, Range<usize>)| {
            places.clone().map(|place| self.arguments.get(place))
        };
        self.commands.iter().map(words)
    }

    pub fn id(&self) -> Option<&str> {
        str::from_utf8(&self.id).ok().filter(|id| !id.is_empty())
    }

    /// The bytes of all its arguments.
    pub(crate) fn len(&self) -> usize {
        self.arguments.bytes.len()
    }

    #[inline]
    pub(super) fn fill(&mut self, line: u64, table: &Table, values: &Values) {
        let value = |places: &[usize], name: usize| Ok::<_, Infallible>(values.get(places[name]));
        self.line = line;
        self.arguments.clear();
        self.commands.clear();
        self.id.clear();
        for (number, command) in table.commands.iter().enumerate() {
            let start = self.arguments.spans.len();
            for (argument, list) in command.template.arguments().zip(&command.lists) {
                match list {
                    None => self.arguments.push(|bytes| {
                        let Ok(()) = argument.fill(bytes, |name| value(&command.places, name));
                    }),
                    Some(list) => {
                        for member in values.all(*list) {
                            self.arguments.push(|bytes| bytes.extend_from_slice(member));
                        }
                    }
                }
            }
            let places = start..self.arguments.spans.len();
            if !command.is_idle(places.len()) {
                self.commands.push((number, places));
            }
        }
        if let Some((template, places)) = &table.id {
            let Ok(()) = template.text().fill(&mut self.id, |name| value(places, name));
        }
    }

    /// Its arguments that the server reads as decimal numbers.
    pub(super) fn amounts(&self, table: &Table) -> impl Iterator<Item = &[u8]> {
        self.commands.iter().flat_map(move |(number, places)| {
            let numbers = table.commands[*number].numbers.iter().flatten();
            let amounts = numbers.filter(|(_, kind)| matches!(kind, Kind::Score | Kind::Increment));
            amounts.map(move |(place, _)| self.arguments.get(places.start + place))
        })
    }

    /// Why the server would refuse one of its commands.
    #[inline]
    pub(super) fn fault(&self, table: &Table, values: &Values) -> Option<String> {
        self.commands.iter().find_map(|(number, places)| {
            let command = &table.commands[*number];
            if let Some(numbers) = &command.numbers {
                // `1{{digits}}` is a number even without its digits.
                if values.empty > 0
                    && let Some(name) = empty_part(command, table, values)
                {
                    return Some(format!("`{}` is empty, and is part of a number", name.text));
                }
                let word = |place: usize| self.arguments.get(places.start + place);
                if numbers.iter().all(|(place, kind)| kind.takes(word(*place))) {
                    return None;
                }
            }
            let words = Vec::from_iter(places.clone().map(|place| self.arguments.get(place)));
            command.fault(&words, |word| Some(&table.names[origin(command, values, word)?]))
        })
    }
}

fn empty_part<'a>(command: &RowCommand, table: &'a Table, values: &Values) -> Option<&'a Name> {
    let numbers = command.numbers.iter().flatten().filter(|(_, kind)| kind.is_number());
    let arguments = numbers.filter_map(|(place, _)| command.template.arguments().nth(*place));
    let mut places = arguments.flat_map(|word| word.names()).map(|own| command.places[own]);
    Some(&table.names[places.find(|place| values.get(*place).is_empty())?])
}

/// The place of the first name in the argument that has become the command's `word`.
fn origin(command: &RowCommand, values: &Values, word: usize) -> Option<usize> {
    let mut end = 0;
    let (argument, _) = command.template.arguments().zip(&command.lists).find(|(_, list)| {
        end += list.map_or(1, |list| values.all(list).len());
        word < end
    })?;
    Some(command.places[argument.names().next()?])
}
