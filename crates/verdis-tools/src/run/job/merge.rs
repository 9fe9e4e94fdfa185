//! How an attempt changes a chunk's rows in the journal. No I/O.

use std::ops::Range;

use verdis::Verdict;

use crate::run::row::{Row, Rows};

/// The rows that stand if the process dies while the lines at `places` are in flight.
pub(super) fn in_flight(before: &Rows, places: &[usize]) -> Rows {
    let mut rows = before.clone();
    for &place in places {
        let row = &mut rows.rows[place];
        if !row.is_settled() {
            *row = Row::new(Verdict::Unknown, row.attempts + 1, None);
        }
    }
    rows
}

/// Puts an attempt's rows at their `places` among the rows from `before` it. `units` are the
/// attempt's commands and blocks.
///
/// A line in doubt stays so if the new attempt fails, since the first may still have run. Under a
/// cursor there is only one run, so its verdict ends the doubt.
pub(super) fn merge(
    mut before: Rows,
    places: &[usize],
    attempt: Rows,
    units: impl Iterator<Item = Range<usize>>,
    has_cursor: bool,
) -> Rows {
    for unit in units {
        let is_block_that_ran =
            unit.len() > 1 && attempt.rows[unit.end - 1].verdict == Verdict::Confirmed;
        for (&place, new) in places[unit.clone()].iter().zip(&attempt.rows[unit]) {
            let old = &mut before.rows[place];
            let attempts = old.attempts + new.attempts;
            let ends_doubt = matches!(new.verdict, Verdict::Confirmed | Verdict::Unknown)
                || (has_cursor && !new.open);
            if !old.is_settled() && (!old.is_in_doubt() || ends_doubt) {
                *old = new.clone();
            }
            old.attempts = attempts;
            // Sending the block yet again would not end this doubt, and would repeat its other lines.
            old.skipped |= is_block_that_ran && !has_cursor && old.is_in_doubt();
        }
    }
    Rows { batch: attempt.batch, ..before }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Confirmed, unMet, Failed, Unknown, Skipped, Not run.
    const LETTERS: &str = "CMFUSN";

    fn row(letter: char) -> Row {
        let verdict = match letter {
            'C' => Verdict::Confirmed,
            'M' => Verdict::Unmet,
            'F' => Verdict::Failed,
            'N' => Verdict::NotRun,
            _ => Verdict::Unknown,
        };
        Row { skipped: letter == 'S', ..Row::new(verdict, 1, None) }
    }

    fn rows(letters: &str) -> Rows {
        Rows { batch: String::new(), rows: letters.chars().map(row).collect() }
    }

    fn letters(rows: &Rows) -> String {
        let letter = |found: &Row| {
            LETTERS.chars().find(|&letter| row(letter) == Row { attempts: 1, ..found.clone() })
        };
        rows.rows.iter().filter_map(letter).collect()
    }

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
