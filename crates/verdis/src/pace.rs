//! Spreads work evenly over time.

use std::time::{Duration, Instant};

/// After a stall, only this much of the lost time is made up, so that no burst follows.
const CATCH_UP: Duration = Duration::from_millis(100);

/// A limit on items per second.
#[derive(Clone, Copy, Debug)]
pub struct Pace {
    per_second: u64,
    next_turn: Instant,
}

impl Pace {
    /// The first items may go at `now`.
    #[must_use]
    pub fn new(per_second: u64, now: Instant) -> Self {
        Self { per_second: per_second.max(1), next_turn: now }
    }

    /// How many items should go together: those of a twentieth of a second.
    #[must_use]
    pub fn burst(&self) -> u64 {
        (self.per_second / 20).max(1)
    }

    /// When the next items may go.
    #[must_use]
    pub fn next_turn(&self) -> Instant {
        self.next_turn
    }

    /// Counts items that went at `now`.
    pub fn spend(&mut self, items: u64, now: Instant) {
        let start = now.checked_sub(CATCH_UP).unwrap_or(now).max(self.next_turn);
        self.next_turn = start + Duration::from_secs_f64(items as f64 / self.per_second as f64);
    }
}

#[test]
fn a_stall_is_not_made_up_in_a_burst() {
    let (start, second) = (Instant::now(), Duration::from_secs(1));
    let mut pace = Pace::new(100, start);
    pace.spend(100, start);
    assert_eq!(pace.next_turn(), start + second);
    pace.spend(100, start + second * 60);
    assert_eq!(pace.next_turn(), start + second * 61 - CATCH_UP);
}
