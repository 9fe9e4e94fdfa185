//! Applies a page whose entries are spread over the slots of a Cluster, exactly once.
//!
//! No script call can span slots, so the effects cannot commit together with the checkpoint. A page is
//! one call per slot, which `slots` makes safe to repeat, and then one that moves the checkpoint.
//!
//! A slot knows a file's line only by its number, and a line that stops a replay is about to be corrected or
//! removed. So without a dead letter, a file's lines apply one after another and none gets ahead of one that fails.
//! For a crash or an outage, the checkpoint says beforehand which lines must stay as they are.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use super::Commands;
use super::answers::{Obstacle, answer, slots_behind};
use super::page_commands::{EntryCommands, PageCommands, one_slot};
use super::slots::{Routed, Slots};
use crate::batch::Batch;
use crate::streams::entry::{Position, SinkError};
use crate::streams::sink::{Checkpoint, Page, SentLines};
use crate::topology::KeyMap;
use crate::verdict::Error;

/// The one slot of these commands' keys.
pub(super) fn slot_of_entry(
    batch: &Batch,
    commands: Range<usize>,
    keys: &KeyMap,
) -> Result<u16, SinkError> {
    let problem = "on a Cluster, the keys of one entry must be in one slot; give them the same hash tag, as in balance:{{{user}}}";
    one_slot(batch, commands, keys, 0).ok_or_else(|| SinkError::new(problem))
}

impl Commands {
    /// Applies a page's commands slot by slot. Returns what the job's hash has to take in with the
    /// checkpoint, and whether the effects are as durable as was asked.
    pub(super) async fn apply_in_slots(
        &mut self,
        slots: &mut Slots,
        page: &mut Page<'_>,
        commands: &PageCommands,
    ) -> Result<(PageCommands, bool), SinkError> {
        if !slots.behind.is_empty() {
            return Err(slots_behind(slots.losses().await?, Obstacle::None).into());
        }
        let batch = &commands.batch;
        let map = self.context.topology.key_map(batch.len(), |index| batch.command(index)).await?;
        let routed = self.route(page, commands, &map).await?;
        // If one call fails, others have applied entries that the checkpoint has not passed.
        let in_doubt = |error: SinkError| if routed.is_empty() { error } else { error.in_doubt() };
        let sent_before = page.job()?.state.sent;
        let is_of_a_file = self.note_lines(page, &routed).await?;
        let is_sequential = is_of_a_file && page.job()?.dead_letter.is_none();
        slots.is_of_one_stream = page.job()?.state.is_of_one_stream();
        slots.is_following = self.is_following;
        let at_once = routed.iter().filter(|_| !is_sequential).collect();
        let answers = slots.call_all(at_once, (batch, &map)).await.map_err(in_doubt)?;
        let mut answers: HashMap<_, _> = answers.into_iter().collect();
        let mut done =
            PageCommands { has_key_fields: commands.has_key_fields, ..Default::default() };
        let (mut end, mut reported) = (routed.len(), 0);
        for (place, Routed { index, slot, is_repeat, .. }) in routed.iter().enumerate() {
            if place == end {
                page.end_before(*index);
                break;
            }
            if *is_repeat {
                page.duplicate(*index);
                continue;
            }
            // It is the next line of a file, or the slot's call ended at an entry that has gone to the dead letter since.
            if answers.get(slot).is_none_or(|answer| answer.letters.is_empty()) {
                if is_sequential && page.is_stopping() {
                    page.end_before(*index);
                    break;
                }
                let rest = routed[place..end].iter();
                let rest = rest.take_while(|later| !is_sequential || later.slot == *slot);
                let rest = rest.filter(|later| later.slot == *slot).collect();
                answers.extend(slots.call_all(rest, (batch, &map)).await.map_err(in_doubt)?);
            }
            let answer = answers.get_mut(slot);
            let (letter, code) = answer
                .and_then(|answer| Some((answer.letters.pop_front()?, answer.code.as_str())))
                .ok_or_else(|| in_doubt(Error::unexpected("the replay's script").into()))?;
            reported += u64::from(letter != b'F');
            let own @ EntryCommands { bookmark, key, .. } = &commands.entries[place];
            if letter != b'F' && commands.has_key_fields {
                // Its commands have run, so the job's script only has to note its key.
                done.entries.push(EntryCommands { commands: 0..0, ..own.clone() });
            }
            if letter == b'P' {
                done.notes.push((format!("failed:{bookmark}"), code.to_owned()));
            }
            if !self.report(page, *index, letter, code) {
                end = place + 1;
            } else if letter == b'F' && commands.has_key_fields {
                // If its event comes again in this page, that is no repeat now.
                end = (place + 1..end).find(|&at| commands.entries[at].key == *key).unwrap_or(end);
            }
        }
        let unreported = answers.values().flat_map(|answer| &answer.letters);
        let ahead = unreported.filter(|&&letter| letter != b'F').count() as u64;
        let state = &mut page.job()?.state;
        let earlier = if state.is_finished() { 0 } else { state.ahead.saturating_sub(reported) };
        state.ahead = earlier.max(ahead);
        if ahead == 0 {
            state.sent = sent_before;
        }
        if page.is_empty() && page.job()?.state.is_closed {
            slots.check_counts().await?;
        }
        let is_durable = match self.durability {
            Some(durability) => {
                let wait = (durability, self.fell_short);
                slots.is_durable((batch, &map), wait).await.map_err(in_doubt)?
            }
            None => true,
        };
        done.notes.extend(slots.take_unsaved());
        Ok((done, is_durable))
    }

    /// If the entries are a file's, has a job store how far they reach, and returns true.
    async fn note_lines(
        &mut self,
        page: &mut Page<'_>,
        routed: &[Routed<'_>],
    ) -> Result<bool, SinkError> {
        let last = routed.last().map(|last| last.entry.naming().position);
        let Some(Position::Line { number, digest }) = last else { return Ok(false) };
        if self.is_resumable {
            let state = &mut page.job()?.state;
            state.sent = state.sent.max(Some(SentLines { count: number, digest }));
            let checkpoint = Checkpoint(Box::new(state.clone())).to_string();
            self.step += 1;
            answer(&self.send(&PageCommands::default(), &checkpoint, &mut false).await?, "ran")?;
        }
        Ok(true)
    }

    /// Finds each entry's slot, and whether it repeats an event. It ends the page where it has to.
    async fn route<'a>(
        &mut self,
        page: &mut Page<'a>,
        commands: &PageCommands,
        map: &KeyMap,
    ) -> Result<Vec<Routed<'a>>, SinkError> {
        let mut seen = HashSet::new();
        if commands.has_key_fields && !commands.entries.is_empty() {
            let keys: Vec<_> = commands.entries.iter().map(|own| own.key.clone()).collect();
            let stored = self.stored(&self.job).await?;
            seen.extend(stored.seen_among(&keys).await?);
            stored.check_keys_seen().await?;
        }
        let (mut routed, mut slots_of_events) = (Vec::new(), HashMap::new());
        for ((index, entry), own) in page.entries().zip(&commands.entries) {
            let (key, own) = (&own.key, own.commands.clone());
            let slot = match slot_of_entry(&commands.batch, own.clone(), map) {
                Ok(slot) => slot,
                Err(error) => {
                    // Its failure can be reported only once all before it have applied.
                    if routed.is_empty() {
                        _ = page.failed(index, &error);
                    }
                    page.end_before(index + usize::from(routed.is_empty()));
                    break;
                }
            };
            let first_slot =
                if commands.has_key_fields { slots_of_events.insert(key, slot) } else { None };
            // Should the event's first entry fail, this one counts. No later entry may pass it by then,
            // and only in the same slot does that failure hold them back.
            if first_slot.is_some_and(|first| first != slot) && !seen.contains(key) {
                page.end_before(index);
                break;
            }
            let is_repeat = first_slot.is_some() || seen.contains(key);
            routed.push(Routed { index, entry, commands: own, slot, is_repeat });
        }
        Ok(routed)
    }
}
