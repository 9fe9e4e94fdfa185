//! One `--command`: which of its arguments are keys or numbers, and whether a row's values fit them.

use verdis::Batch;
use verdis::internal::{Argument, TemplateParts};
use verdis::template::CommandTemplate;

use super::Name;
use super::numbers::{self, Kind};

pub(super) struct RowCommand {
    pub(super) template: CommandTemplate,
    /// The places of its own names among the table's.
    pub(super) places: Vec<usize>,
    /// For each argument that stands for several, the place of its name among the table's.
    pub(super) lists: Vec<Option<usize>>,
    /// In capitals.
    name: Vec<u8>,
    /// Where values must be numbers. `None` if that depends on the row.
    pub(super) numbers: Option<Vec<(usize, Kind)>>,
}

impl RowCommand {
    /// Notes in `names` which of them are keys.
    pub(super) fn new(
        template: CommandTemplate,
        places: Vec<usize>,
        names: &mut [Name],
    ) -> Result<Self, String> {
        // A stand-in for each value shows whether any row could be sent.
        let words = Vec::from_iter(template.arguments().map(|word| word.literal().unwrap_or(b"1")));
        let mut sample = Batch::new();
        sample.push_arguments(&words);
        sample.check().map_err(|error| error.to_string())?;
        let name = words[0].to_ascii_uppercase();
        let mut lists = Vec::new();
        for argument in template.arguments() {
            let list = argument.names().map(|own| places[own]).find(|&at| names[at].is_list());
            if let Some(list) = list.filter(|_| !is_one_name(argument)) {
                return Err(format!(
                    "{{{{{}}}}} stands for several arguments, so write it apart from other text",
                    names[list].text
                ));
            }
            lists.push(list);
        }
        let (first, count, step) = keys(&name, &template);
        for key in template.arguments().skip(first).step_by(step).take(count) {
            for place in key.names().map(|own| places[own]) {
                if names[place].is_list() && count != usize::MAX {
                    return Err(format!(
                        "{{{{{}}}}} stands for several arguments, and the command takes one key there",
                        names[place].text
                    ));
                }
                names[place].identifies = true;
                names[place].key_step = step;
            }
        }
        for key in template.arguments().skip(2).take(source_keys(&name, &template)) {
            key.names().for_each(|own| names[places[own]].is_required = true);
        }
        let is_filled = |place: usize| {
            template.arguments().nth(place).is_some_and(|word| word.literal().is_none())
        };
        let mut numbers = numbers::places(&words);
        numbers.retain(|(place, _)| is_filled(*place));
        let is_number = |place: usize| numbers.iter().any(|(other, _)| *other == place);
        let first_option = match name.as_slice() {
            b"SET" => 3,
            b"GETEX" => 2,
            _ => words.len(),
        };
        let is_fixed = lists.iter().all(Option::is_none)
            && (first_option..words.len()).all(|place| !is_filled(place) || is_number(place));
        Ok(Self { numbers: is_fixed.then_some(numbers), template, places, lists, name })
    }

    /// Whether it has nothing to do with so few arguments, as SADD with an empty array.
    #[inline]
    pub(super) fn is_idle(&self, arguments: usize) -> bool {
        let takes_only_keys = || matches!(self.name.as_slice(), b"DEL" | b"UNLINK" | b"TOUCH");
        arguments < self.lists.len() && arguments < if takes_only_keys() { 2 } else { 3 }
    }

    /// Why the server would refuse these `words`. `origin` gives the name that has filled one of them.
    pub(super) fn fault<'a>(
        &self,
        words: &[&[u8]],
        origin: impl Fn(usize) -> Option<&'a Name>,
    ) -> Option<String> {
        let wrong_number = numbers::places(words).into_iter().find_map(|(place, kind)| {
            let word = words.get(place).filter(|word| !kind.takes(word))?;
            let column = &origin(place)?.text;
            let word = String::from_utf8_lossy(word);
            let what = match word.trim() {
                "" => "is empty".to_owned(),
                _ => format!("gives \"{word:.40}\""),
            };
            Some(format!("`{column}` {what}, and the server takes only {}", kind.name()))
        });
        wrong_number.or_else(|| self.wrong_count(words))
    }

    fn wrong_count(&self, words: &[&[u8]]) -> Option<String> {
        self.lists.iter().flatten().next()?;
        let first_number = || numbers::places(words).first().map_or(words.len(), |first| first.0);
        let (first, size) = match self.name.as_slice() {
            b"MSET" | b"MSETNX" => (1, 2),
            b"HSET" | b"HMSET" => (2, 2),
            b"XADD" => (words.iter().position(|word| *word == b"*")? + 1, 2),
            b"ZADD" => (first_number(), 2),
            b"GEOADD" => (first_number(), 3),
            _ => return None,
        };
        let count = words.len().saturating_sub(first);
        (count == 0 || count % size != 0).then(|| {
            let name = String::from_utf8_lossy(&self.name);
            format!("{name} takes its values in sets of {size}, and this row gives it {count}")
        })
    }
}

fn is_one_name(argument: Argument<'_>) -> bool {
    let mut text = Vec::new();
    let Ok(()) = argument.fill(&mut text, |_| Ok::<_, std::convert::Infallible>("*"));
    text == b"*"
}

fn written_count(template: &CommandTemplate) -> usize {
    let word = template.arguments().nth(2).and_then(Argument::literal).unwrap_or_default();
    str::from_utf8(word).ok().and_then(|count| count.parse().ok()).unwrap_or(0)
}

/// The first argument that is a key, their count, and the step between them, as far as that is known
/// without a server.
fn keys(name: &[u8], template: &CommandTemplate) -> (usize, usize, usize) {
    match name {
        b"EVAL" | b"EVALSHA" | b"FCALL" => (3, written_count(template), 1),
        b"DEL" | b"UNLINK" | b"TOUCH" => (1, usize::MAX, 1),
        b"MSET" | b"MSETNX" => (1, usize::MAX, 2),
        b"RENAME" | b"RENAMENX" | b"COPY" | b"SMOVE" | b"LMOVE" | b"RPOPLPUSH" => (1, 2, 1),
        b"XGROUP" => (2, 1, 1),
        _ => (1, 1, 1),
    }
}

/// How many arguments after the first name keys to read from. With an empty one the command would read
/// nothing, and store that.
fn source_keys(name: &[u8], template: &CommandTemplate) -> usize {
    match name {
        b"SUNIONSTORE" | b"SINTERSTORE" | b"SDIFFSTORE" | b"PFMERGE" | b"BITOP" => usize::MAX,
        b"ZUNIONSTORE" | b"ZINTERSTORE" | b"ZDIFFSTORE" => {
            written_count(template).saturating_add(1)
        }
        b"ZRANGESTORE" | b"GEOSEARCHSTORE" | b"BLMOVE" | b"BRPOPLPUSH" => 1,
        _ => 0,
    }
}
