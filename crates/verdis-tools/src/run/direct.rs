//! Sends a file without a journal.

use super::check::{Reached, Run};
use super::chunk::Chunk;
use super::outcome::{Event, Halt, Lost, Notice, OnEvent, Outcome};
use super::recheck::Recheck;
use super::row::{Row, Rows};
use super::sender::{Answered, Sender};
use super::servers::Servers;
use super::totals::Totals;
use crate::{Error, ErrorKind, Stop};

/// If only a part of a chunk was sent: the whole, and the places of that part's lines in it.
type Whole = Option<(Chunk, Vec<usize>)>;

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
        let has_receipts = reached.is_ok() && self.options.uses_receipts();
        let mut recheck = if has_receipts { Some(Recheck::begin(self).await) } else { None };
        sender.halt = reached.err().map(Halt::Error);
        let mut totals = Totals::default();
        let mut report = |answered: Answered<Whole>| {
            let (chunk, rows) = make_whole(answered);
            rows.rows.iter().for_each(|row| totals.add(row));
            if let Some(recheck) = &mut recheck {
                rows.rows.iter().for_each(|row| recheck.add(row));
            }
            on_event(Event::Lines(&chunk, &rows));
            on_event(Event::Progress(totals.lines()));
        };
        let mut chunker = self.chunker()?;
        while let Ok(Some(chunk)) = chunker.next(self.options.chunk_size()) {
            let is_large = chunk.is_large();
            let unsent = self.send_chunk(&mut sender, chunk).await;
            if is_large || unsent.is_some() {
                sender.finish().await;
            }
            sender.take_answered().for_each(&mut report);
            if let Some(chunk) = unsent {
                report(Answered { rows: Rows::unsent(&chunk), chunk, tag: None });
            }
        }
        sender.finish().await;
        sender.take_answered().for_each(report);
        if let unread @ 1.. = totals.fill_up(self.lines) {
            on_event(Event::Notice(Notice::FileChanged(unread)));
        }
        sender.tell_of_receipts(on_event);
        // After other trouble the run must be repeated anyway, and the server would most likely not answer.
        let recheck = recheck.filter(|_| matches!(sender.halt, None | Some(Halt::MaxErrors)));
        let lost = match servers {
            Some(before) => self.find_losses(&before, recheck, &mut totals, stop, on_event).await,
            None => None,
        };
        Ok(Outcome {
            totals,
            halt: sender.halt,
            needs_choice: false,
            lost,
            remembered_until: self.remembered_until.get(),
        })
    }

    /// Warns of what the servers may have lost, or if the lines have receipts, finds out.
    async fn find_losses(
        &self,
        before: &Servers,
        recheck: Option<Recheck>,
        totals: &mut Totals,
        stop: &Stop,
        on_event: OnEvent<'_>,
    ) -> Option<Lost> {
        let now = Servers::ask(self).await;
        let recheck = recheck.filter(|_| !before.is_undisturbed(&now));
        before.warn(&now, self, recheck.is_some(), on_event);
        let recheck = recheck?;
        let found = tokio::select! {
            found = recheck.find(self, totals) => found,
            () = stop.requested() => Err(Error::new(ErrorKind::Stopped, "stopped by a signal")),
        };
        let lost = found.unwrap_or_else(|error| {
            on_event(Event::Notice(Notice::NotRechecked(error)));
            None
        })?;
        // A flush of database 0 takes the receipts of data in the others.
        Some(Lost { is_proven: lost.is_proven && !before.was_flushed(&now), ..lost })
    }

    /// Gives the chunk back if it must not go.
    async fn send_chunk(&self, sender: &mut Sender<'_, Whole>, mut chunk: Chunk) -> Option<Chunk> {
        if !sender.admit(&chunk).await {
            return Some(chunk);
        }
        let mut whole = None;
        if self.options.retries_failed && !chunk.is_select() {
            match self.known_part(&chunk).await {
                Ok((part, places)) => whole = Some((std::mem::replace(&mut chunk, part), places)),
                Err(error) => {
                    sender.halt = Some(Halt::Error(error));
                    return Some(chunk);
                }
            }
        }
        let batch = if self.options.reports_commands || chunk.uses_receipts {
            chunk.batch.share()
        } else {
            std::mem::take(&mut chunk.batch)
        };
        sender.send(chunk, batch, whole).await;
        None
    }
}

fn make_whole(Answered { chunk, rows, tag }: Answered<Whole>) -> (Chunk, Rows) {
    let Some((whole, places)) = tag else { return (chunk, rows) };
    let mut all = vec![Row::without_receipt(); whole.lines.len()];
    places.into_iter().zip(rows.rows).for_each(|(place, row)| all[place] = row);
    (whole, Rows { batch: rows.batch, rows: all })
}
