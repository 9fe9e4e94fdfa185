//! Sends a file without a journal.

use super::check::{Reached, Run};
use super::chunk::Chunk;
use super::outcome::{Event, Halt, Notice, OnEvent, Outcome};
use super::row::Rows;
use super::sender::Sender;
use super::servers::Servers;
use super::totals::Totals;
use crate::{Error, Stop};

impl Run {
    /// Sends the file, and gives each chunk's verdicts as they come in.
    pub async fn send(
        &self,
        reached: Reached,
        stop: &Stop,
        on_event: OnEvent<'_>,
    ) -> Result<Outcome, Error> {
        let mut sender = Sender::new(self, stop, matches!(reached, Ok(true)));
        let servers = if reached.is_ok() { Some(Servers::ask(self).await) } else { None };
        sender.halt = reached.err().map(Halt::Error);
        let mut totals = Totals::default();
        let mut report = |chunk: &Chunk, rows: &Rows| {
            rows.rows.iter().for_each(|row| totals.add(row));
            on_event(Event::Lines(chunk, rows));
            on_event(Event::Progress(totals.lines()));
        };
        let mut chunker = self.chunker()?;
        while let Ok(Some(mut chunk)) = chunker.next(self.options.chunk_size()) {
            let is_admitted = sender.admit(&chunk).await;
            sender.take_answered().for_each(|answered| report(&answered.chunk, &answered.rows));
            if is_admitted {
                let is_large = chunk.is_large();
                let batch = if self.options.reports_commands {
                    chunk.batch.share()
                } else {
                    std::mem::take(&mut chunk.batch)
                };
                sender.send(chunk, batch, ()).await;
                if is_large {
                    sender.finish().await;
                    sender
                        .take_answered()
                        .for_each(|answered| report(&answered.chunk, &answered.rows));
                }
            } else {
                report(&chunk, &Rows::unsent(&chunk));
            }
        }
        sender.finish().await;
        sender.take_answered().for_each(|answered| report(&answered.chunk, &answered.rows));
        if let unread @ 1.. = totals.fill_up(self.lines) {
            on_event(Event::Notice(Notice::FileChanged(unread)));
        }
        if let Some(servers) = servers {
            servers.warn_of_losses(self, on_event).await;
        }
        Ok(Outcome { totals, halt: sender.halt, needs_choice: false })
    }
}
