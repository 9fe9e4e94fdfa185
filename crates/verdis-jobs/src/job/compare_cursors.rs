//! Reads a job's cursors, and brings them and the journal into agreement.
//!
//! Slot 0's cursor also holds the job's `ticket`, and on a Cluster how far it may have
//! `reached`. With those, a run that has no journal can judge the cursors that are missing.

use verdis::internal::{CursorFields, CursorStore, Expected, MissingReason};

use super::open::RunJob;
use crate::cursors::{Comparison, Cursor, CursorPass, UnitCounter};
use crate::file::{Chunk, Unknown};
use crate::journal::JobProgress;
use crate::report::{Caller, Notice, Row, mark_unverifiable};
use crate::server::{Damage, can_evict_any_key};
use crate::{Error, Result};

/// Another process, or a very short lifetime, can keep undoing the repairs.
const ROUNDS: u32 = 3;

/// What the server holds of a job.
pub(crate) struct CursorSurvey {
    pub(crate) store: CursorStore,
    pub(crate) cursors: Vec<Cursor>,
    /// The baseline under which the cursors were last seen.
    earlier: Option<CursorStore>,
    /// For each slot, why its cursor may be missing.
    pub(crate) reasons: Vec<MissingReason>,
    /// No process has sent a line from this index on, as far as the cursors tell.
    pub(crate) reached: u64,
    pub(crate) damage: Damage,
    /// The server's record has the whole file as applied.
    is_recorded: bool,
}

impl RunJob<'_> {
    /// Corrects the journal from the cursors and, unless the user has to choose first, the cursors from
    /// the journal. Returns the cursors as they then are.
    pub(crate) async fn compare_cursors(
        &self,
        choice: Option<Unknown>,
        caller: Caller<'_>,
    ) -> Result<CursorPass> {
        for _ in 1..ROUNDS {
            if let (pass, false) = self.compare_round(choice, caller).await? {
                return Ok(pass);
            }
        }
        Ok(self.compare_round(choice, caller).await?.0)
    }

    /// Reads the cursors, and writes nothing.
    pub(crate) async fn survey(&self, progress: &JobProgress) -> Result<CursorSurvey> {
        let client = &self.run.client;
        // Counted before the cursors are read, so that no eviction of one goes unseen.
        let store = CursorStore::begin(client, &self.cursor_name()).await?;
        let cursors = store.read_all().await?.into_iter().map(Cursor::parse);
        let cursors = cursors.collect::<Result<Vec<_>>>()?;
        let CursorFields { ticket, reached, .. } = store.read(0).await?;
        let mut reached = reached.unwrap_or(0);
        let is_known = cursors.iter().any(|cursor| cursor.exists);
        let earlier = progress.ticket.clone().or(ticket);
        let earlier = earlier.map(|ticket| CursorStore::resume(client, &ticket)).transpose()?;
        let mut reasons = match &earlier {
            _ if progress.is_migrating => vec![MissingReason::Expired; cursors.len()],
            Some(earlier) => earlier.missing_reasons().await?,
            // Lines were sent, and the ticket went with slot 0's cursor or with a part of the state file.
            None if is_known || progress.reached > 0 => {
                vec![MissingReason::Unverifiable; cursors.len()]
            }
            None => vec![MissingReason::Lost; cursors.len()],
        };
        // Without slot 0's cursor, nothing says how far the job came.
        if is_known && earlier.is_none() && !progress.is_migrating {
            reached = self.run.file.lines;
        }
        let found = self.run.own_record().await?;
        let damage = self.damage(found.as_ref()).await?;
        for reason in &mut reasons {
            *reason = damage.correct(*reason);
        }
        let is_recorded = found.is_some_and(|found| found.intact_totals().is_some());
        Ok(CursorSurvey { store, cursors, earlier, reasons, reached, damage, is_recorded })
    }

    /// Also returns whether it has changed a cursor, which must then be read again.
    async fn compare_round(
        &self,
        choice: Option<Unknown>,
        caller: Caller<'_>,
    ) -> Result<(CursorPass, bool)> {
        let mut progress = self.progress()?;
        let CursorSurvey { mut store, mut cursors, earlier, reasons, reached, is_recorded, .. } =
            self.survey(&progress).await?;
        let is_new_here = progress.ticket.is_none() && !progress.is_migrating;
        // Slot 0's cursor says how far other processes came. If it is gone, the lines of every slot
        // without a cursor are unknown.
        let unclear = self.others.as_ref().filter(|_| !cursors[0].exists);
        if reached > progress.announced {
            self.doubt_through(reached, false).await?;
            progress.announced = reached;
        }

        let mut comparison = Comparison::new(&cursors, &reasons, choice);
        let mut counter = UnitCounter::new(cursors.len());
        let compare = async |chunk: &Chunk, rows: &mut [Row], is_journaled: bool| {
            if !is_journaled && comparison.ahead == 0 && unclear.is_none() {
                return Ok(false);
            }
            for unit in counter.units(&self.run.client, chunk).await? {
                let rows = &mut rows[unit.lines.clone()];
                if let Some(why) = unclear.filter(|_| !cursors[usize::from(unit.slot)].exists) {
                    mark_unverifiable(rows, why);
                }
                comparison.unit(&unit, rows);
            }
            Ok(true)
        };
        self.revise(compare).await?;
        if comparison.ahead > 0 {
            return Err(Error::refused("the job's cursors count more commands than its file has"));
        }

        let is_finished = self.is_finished()?;
        if is_new_here && comparison.learnt > 0 {
            let applied = cursors.iter().map(|cursor| cursor.position).sum();
            caller.notify(Notice::KnownToServer {
                applied,
                is_all: applied == self.run.file.operations,
            });
        } else if is_new_here && can_evict_any_key(&self.run.client).await {
            caller.notify(Notice::CursorCanBeEvicted);
        } else if comparison.has_expired_cursor
            && !progress.is_migrating
            && !(is_finished && is_recorded)
        {
            self.has_expired_cursors.set(true);
            caller.notify(if is_finished {
                Notice::Unchecked(None)
            } else {
                Notice::CursorExpired
            });
        }
        // Expired cursors are not written again for a finished job, which has nothing left to guard.
        let is_over = is_finished && comparison.has_expired_cursor && !progress.is_migrating;
        let mut is_repaired = false;
        if is_over || (choice.is_none() && self.awaits_choice()?) {
            store = earlier.unwrap_or(store);
        } else {
            let repairs = comparison.repairs();
            is_repaired = !repairs.is_empty();
            cursors[0].exists |= repairs.first().is_some_and(|(slot, ..)| *slot == 0);
            store.update(repairs).await?;
            renew(&mut store, earlier.as_ref(), &cursors, progress.announced).await?;
            cursors[0].exists = true;
            progress.is_migrating = false;
        }
        progress.ticket = Some(store.ticket());
        progress.save(&self.job)?;
        Ok((CursorPass::new(store, &cursors), is_repaired))
    }
}

/// Renews the TTLs, so that a missing cursor means data loss, and writes the job's ticket.
async fn renew(
    store: &mut CursorStore,
    earlier: Option<&CursorStore>,
    cursors: &[Cursor],
    reached: u64,
) -> Result<()> {
    let mut fields =
        CursorFields { format: Some(CursorFields::JOB_FORMAT), ..CursorFields::default() };
    let existing = (0..).zip(cursors).filter(|(_, cursor)| cursor.exists);
    let touches = existing.map(|(slot, _)| (slot, Expected::Present, fields.clone()));
    if !store.update(touches).await?
        && let Some(earlier) = earlier
    {
        store.keep_deadline_of(earlier);
    }
    fields.ticket = Some(store.ticket());
    fields.reached = Some(reached);
    fields.position = (!cursors[0].exists).then_some(0);
    let expected = if cursors[0].exists { Expected::Present } else { Expected::Missing };
    store.update([(0, expected, fields)]).await?;
    Ok(())
}
