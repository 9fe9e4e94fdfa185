//! A job's journal: the rows of every chunk that may have been sent.
//!
//! A chunk is written as unknown, durably, before it is sent, and again with its verdicts later.

use rusqlite::{OptionalExtension, params};
use serde::{Deserialize, Serialize};

use crate::Result;
use crate::report::{Row, Rows};
use crate::state::Job;

/// Equal neighbours are stored once, with their count.
#[derive(Serialize, Deserialize)]
struct StoredRows {
    batch: String,
    runs: Vec<(u32, Row)>,
}

pub(crate) struct Journal<'a>(pub(crate) &'a Job);

impl Journal<'_> {
    pub(crate) fn read(&self, number: u64) -> Result<Option<Rows>> {
        let sql = "SELECT rows FROM chunks WHERE job = ? AND number = ?";
        let mut query = self.0.database().prepare_cached(sql)?;
        let text = query.query_row(params![self.0.id(), number.cast_signed()], |row| row.get(0));
        let Some(text): Option<String> = text.optional()? else { return Ok(None) };
        let StoredRows { batch, runs } = serde_json::from_str(&text)?;
        let expand = |(count, row)| std::iter::repeat_n(row, count as usize);
        Ok(Some(Rows { batch, rows: runs.into_iter().flat_map(expand).collect() }))
    }

    /// Call it inside [`Job::atomically`].
    pub(crate) fn write(&self, number: u64, rows: &Rows) -> Result<()> {
        let count = |run: &[Row]| (u32::try_from(run.len()).unwrap_or(u32::MAX), run[0].clone());
        let runs = rows.rows.chunk_by(Row::eq).map(count).collect();
        let text = serde_json::to_string(&StoredRows { batch: rows.batch.clone(), runs })?;
        let sql = "INSERT OR REPLACE INTO chunks (job, number, rows) VALUES (?, ?, ?)";
        let mut insert = self.0.database().prepare_cached(sql)?;
        insert.execute(params![self.0.id(), number.cast_signed(), text])?;
        Ok(())
    }

    pub(crate) fn for_each(&self, mut visit: impl FnMut(&Row)) -> Result<()> {
        for number in 0.. {
            let Some(rows) = self.read(number)? else { break };
            rows.rows.iter().for_each(&mut visit);
        }
        Ok(())
    }
}
