//! How an attempt changes a chunk's rows in the journal. No I/O.

use std::collections::HashSet;
use std::ops::Range;

use verdis::Verdict;
use verdis::internal::ends_doubt;

use crate::file::{Chunk, Role};
use crate::report::{Row, Rows};

/// The rows that stand if the process dies while the lines at `places` are in flight.
pub(crate) fn in_flight(before: &Rows, places: &[usize]) -> Rows {
    let mut rows = before.clone();
    for &place in places {
        let row = &mut rows.rows[place];
        if !row.is_settled() {
            row.replace(Row::in_flight(row.attempts + 1));
        }
    }
    rows
}

/// Merges an attempt's rows into those from `before` it, at these `places`. `units` are the
/// attempt's commands and blocks.
///
/// A line in doubt stays so if the new attempt fails, since the first may still have run. Under a
/// cursor or a receipt there is only one run, so its verdict ends the doubt.
pub(crate) fn merge(
    mut before: Rows,
    places: &[usize],
    attempt: Rows,
    units: impl Iterator<Item = Range<usize>>,
    has_cursor: bool,
) -> Rows {
    for unit in units {
        let is_block_that_ran = attempt.rows[unit.end - 1].error() != Some("EXECABORT")
            && attempt.rows[unit.clone()].iter().any(|row| row.verdict == Verdict::Confirmed);
        for (&place, new) in places[unit.clone()].iter().zip(&attempt.rows[unit]) {
            let old = &mut before.rows[place];
            let attempts = old.attempts + new.attempts;
            let is_decisive = ends_doubt(
                new.verdict,
                (has_cursor && !new.open) || (new.is_from_receipt && !old.is_beyond_proof()),
            );
            if !old.is_settled() && (!old.is_in_doubt() || is_decisive) {
                // The receipt of a line in doubt is most likely from this job's own first attempt.
                let is_own = old.is_in_doubt() && !old.duplicate && new.is_from_receipt;
                old.replace(Row { duplicate: new.duplicate && !is_own, ..new.clone() });
            }
            old.attempts = attempts;
            // Sending the block yet again would not end this doubt, and would repeat its other lines.
            old.skipped |= is_block_that_ran && !has_cursor && old.is_in_doubt();
        }
    }
    Rows { batch: attempt.batch, ..before }
}

/// A chunk, the keys of each of its operations if the server has told them, and its new rows.
pub(crate) type KeyedChunk<'a> = (&'a Chunk, Vec<Vec<Vec<u8>>>, &'a mut [Row]);

/// Makes the lines that the server turned away open again, so that a resumed job sends them.
///
/// One stays failed if a later line has used one of its keys, since it would then apply out of order.
/// A command without known keys counts as using them all.
pub(crate) fn reopen_turned_away(chunks: &mut [KeyedChunk<'_>]) {
    let mut used = HashSet::new();
    let mut is_any_used = false;
    let mut are_all_used = false;
    for (chunk, keys, rows) in chunks.iter_mut().rev().filter(|(chunk, ..)| !chunk.is_select()) {
        for lines in chunk.units().collect::<Vec<_>>().into_iter().rev() {
            let own = keys.get(chunk.operations(&lines)).unwrap_or_default();
            let is_unbounded = own.is_empty() || own.iter().any(Vec::is_empty);
            let rows = &mut rows[lines.clone()];
            let has_run = chunk.lines[lines]
                .iter()
                .zip(&*rows)
                .any(|(line, row)| line.role == Role::Command && row.may_have_run());
            let is_overtaken = are_all_used
                || (is_unbounded && is_any_used)
                || own.iter().flatten().any(|key| used.contains(key));
            if has_run {
                used.extend(own.iter().flatten().cloned());
                is_any_used = true;
                are_all_used |= is_unbounded;
            } else if let Some(refusal) =
                rows.iter().find(|row| row.is_turned_away).filter(|_| !is_overtaken)
            {
                let open = Row { verdict: Verdict::NotRun, open: true, ..refusal.clone() };
                rows.fill(open);
            }
        }
    }
}

/// Rows as letters: Confirmed, unMet, Failed, Unknown, `?` for lost, Skipped, Not run.
#[cfg(test)]
pub(crate) mod letters {
    use super::*;

    pub(crate) fn rows(letters: &str) -> Rows {
        let row = |letter| match letter {
            'C' => Row::new(Verdict::Confirmed, 1, None),
            'R' => Row { revoked: true, ..Row::new(Verdict::Confirmed, 1, None) },
            'M' => Row::new(Verdict::Unmet, 1, None),
            'F' => Row::new(Verdict::Failed, 1, None),
            'N' => Row::new(Verdict::NotRun, 1, None),
            '?' => Row::lost(1, true),
            _ => Row { skipped: letter == 'S', ..Row::in_flight(1) },
        };
        Rows { batch: String::new(), rows: letters.chars().map(row).collect() }
    }

    pub(crate) fn letters(rows: &Rows) -> String {
        let letter = |row: &Row| match row.verdict {
            Verdict::Confirmed if row.revoked => 'R',
            Verdict::Confirmed => 'C',
            Verdict::Unmet => 'M',
            Verdict::Failed => 'F',
            Verdict::NotRun => 'N',
            Verdict::Unknown if row.skipped => 'S',
            Verdict::Unknown if row.is_beyond_proof() => '?',
            Verdict::Unknown => 'U',
        };
        rows.rows.iter().map(letter).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::letters::{letters, rows};
    use super::*;

    fn merged(before: &str, attempt: &str, has_cursor: bool) -> String {
        let (places, units) =
            (Vec::from_iter(0..before.len()), (0..before.len()).map(|at| at..at + 1));
        letters(&merge(rows(before), &places, rows(attempt), units, has_cursor))
    }

    #[test]
    fn only_a_success_or_a_cursor_ends_doubt() {
        assert_eq!(merged("UUUUU", "CMFUN", false), "CUUUU");
        assert_eq!(merged("UUUUU", "CMFUN", true), "CMFUU");
    }

    #[test]
    fn an_open_line_takes_the_new_verdict_and_a_settled_one_keeps_its_own() {
        for has_cursor in [false, true] {
            assert_eq!(merged("NNNNN", "CMFUN", has_cursor), "CMFUN");
            assert_eq!(merged("CMFS", "UNCC", has_cursor), "CMFS");
        }
    }

    #[test]
    fn a_resent_block_that_ran_is_not_sent_a_third_time() {
        let after = merge(rows("FUUUU"), &[1, 2, 3, 4], rows("CCFC"), std::iter::once(0..4), false);
        assert_eq!(letters(&after), "FCCSC");
        assert_eq!(Vec::from_iter(after.rows.iter().map(|row| row.attempts)), [1, 2, 2, 2, 2]);
    }

    #[test]
    fn only_unsettled_lines_that_are_sent_become_unknown() {
        assert_eq!(letters(&in_flight(&rows("CNSNN"), &[0, 1, 2, 3])), "CUSUN");
    }
}
