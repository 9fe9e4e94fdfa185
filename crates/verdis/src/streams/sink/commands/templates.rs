//! Makes an entry's commands: from templates, or as a copy to a stream.

use std::convert::Infallible;
use std::sync::Arc;

use super::spread::slot_of_entry;
use super::{Build, Commands};
use crate::batch::{Batch, check_on};
use crate::context::Context;
use crate::streams::entry::{Entry, SinkError};
use crate::template::CommandTemplate;
use crate::template::parts::TemplateParts;
use crate::verdict::{Error, command_name};

/// The checkpoint's slot is the same for all templates, so that a job finds it after they were changed.
const HOME: &[u8] = b"verdis";

impl Commands {
    pub(crate) fn from_templates(
        context: Arc<Context>,
        templates: impl IntoIterator<Item = CommandTemplate>,
    ) -> Self {
        let templates: Arc<[CommandTemplate]> = templates.into_iter().collect();
        let (mut filler, own) = (Filler::default(), templates.clone());
        let build = move |entry: &Entry, batch: &mut Batch| -> Result<(), SinkError> {
            own.iter().try_for_each(|template| {
                filler.push(template, batch, |name| entry.required(&template.names()[name]))
            })
        };
        let target = identity(&templates);
        Self { target, templates: Some(templates), ..Self::new(context, HOME, Box::new(build)) }
    }

    pub(crate) fn to_stream(context: Arc<Context>, key: &[u8]) -> Self {
        Self { is_copy: true, ..Self::new(context, key, copy(key.to_vec(), false)) }
    }

    /// Has a [`stream_sink`](crate::Client::stream_sink) give each entry the id that it had. The replay
    /// stops at an id that is not above every id that the target stream has had. Other sinks refuse to
    /// start with it.
    #[must_use]
    pub fn keep_ids(mut self, keep: bool) -> Self {
        self.keeps_ids = keep;
        if self.is_copy {
            self.build = copy(self.home.clone(), keep);
            self.target = [&self.home[..], if keep { b"\0with ids" } else { b"" }].concat();
        }
        self
    }

    /// The streams that it is known to append to, as in [`CommandTemplate::appends_to`].
    pub(super) fn streams_written(&self) -> Vec<Vec<u8>> {
        let templates = self.templates.as_deref().unwrap_or_default();
        let keys = templates.iter().filter_map(CommandTemplate::appends_to);
        keys.chain(self.is_copy.then_some(&self.home[..])).map(<[u8]>::to_vec).collect()
    }

    /// Refuses templates that would fail for every entry, before any entry has had an effect.
    pub(super) async fn check_templates(&mut self) -> Result<(), Error> {
        let Some(templates) = self.templates.clone() else {
            // A closure's commands are checked as they come, with the table if the server gives one.
            if !self.is_copy && self.context.topology.is_table_worth_asking_for() {
                _ = self.context.topology.table().await;
            }
            return Ok(());
        };
        if templates.is_empty() {
            return Err(Error::invalid("there is no template, so no entry would have an effect"));
        }
        let (mut filler, mut sample) = (Filler::default(), Batch::new());
        for template in templates.iter() {
            let Ok(()) = filler.push(template, &mut sample, |_| Ok::<_, Infallible>("1"));
        }
        (0..sample.len()).try_for_each(|index| sample.check_in_replay(index, None))?;
        let topology = &self.context.topology;
        let is_cluster = topology.routes().await?.is_cluster();
        let keys = match topology.key_map(sample.len(), |index| sample.command(index)).await {
            // Outside a Cluster, the sink works without the right to COMMAND.
            Err(error) if !is_cluster && !error.cause().is_transient() => return Ok(()),
            keys => keys?,
        };
        for mut command in (0..sample.len()).map(|index| sample.command(index)) {
            let problem = match keys.table.traits(&command) {
                None => "the server has no such command",
                Some(traits) if !traits.has_right_arity => "it has the wrong number of arguments",
                Some(traits) if traits.only_reads => "it only reads, so it would have no effect",
                Some(_) => continue,
            };
            let name = command_name(command.next().unwrap_or_default());
            return Err(Error::invalid(format_args!(
                "the template of {name} is refused: {problem}"
            )));
        }
        (0..sample.len()).try_for_each(|index| sample.check_in_replay(index, Some(&keys.table)))?;
        check_on(&sample, &keys, is_cluster, false)?;
        if is_cluster {
            slot_of_entry(&sample, 0..sample.len(), &keys).map_err(SinkError::at_start)?;
        }
        Ok(())
    }
}

/// Keeps its buffers from one command to the next.
#[derive(Default)]
struct Filler {
    bytes: Vec<u8>,
    arguments: Vec<std::ops::Range<usize>>,
}

impl Filler {
    fn push<V: AsRef<[u8]>, E>(
        &mut self,
        template: &CommandTemplate,
        batch: &mut Batch,
        mut value: impl FnMut(usize) -> Result<V, E>,
    ) -> Result<(), E> {
        self.bytes.clear();
        self.arguments.clear();
        for argument in template.arguments() {
            let start = self.bytes.len();
            argument.fill(&mut self.bytes, &mut value)?;
            self.arguments.push(start..self.bytes.len());
        }
        batch.push_arguments(self.arguments.iter().map(|range| &self.bytes[range.clone()]));
        Ok(())
    }
}

/// The templates without what does not change their commands: spacing, and the kind of quotes.
fn identity(templates: &[CommandTemplate]) -> Vec<u8> {
    let (mut filler, mut batch) = (Filler::default(), Batch::new());
    for template in templates {
        let written =
            |name: usize| Ok::<_, Infallible>(format!("{{{{{}}}}}", template.names()[name]));
        let Ok(()) = filler.push(template, &mut batch, written);
    }
    batch.encoded(0..batch.len()).to_vec()
}

fn copy(key: Vec<u8>, keeps_ids: bool) -> Build {
    Box::new(move |entry: &Entry, batch: &mut Batch| {
        let id = keeps_ids.then(|| entry.id().to_string());
        let head = [b"XADD", key.as_slice(), id.as_deref().unwrap_or("*").as_bytes()];
        batch.push_arguments(head.into_iter().chain(entry.strings()).collect::<Vec<_>>());
        Ok(())
    })
}
