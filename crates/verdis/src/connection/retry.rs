//! The one budget and backoff that every retry in Verdis uses.

use std::time::{Duration, Instant};

/// A bound on trying again: attempts, a deadline, and a capped, jittered pause between attempts.
///
/// ```
/// use std::time::Duration;
///
/// let retry = verdis::Retry::new().attempts(5).deadline(Duration::from_secs(2));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Retry {
    attempts: u32,
    deadline: Duration,
    first_pause: Duration,
    longest_pause: Duration,
    pub(crate) ends_at_timeout: bool,
}

impl Retry {
    /// Up to 100 attempts within 10 seconds, with pauses that double from 2 ms to 500 ms.
    pub const fn new() -> Self {
        Self {
            attempts: 100,
            deadline: Duration::from_secs(10),
            first_pause: Duration::from_millis(2),
            longest_pause: Duration::from_millis(500),
            ends_at_timeout: false,
        }
    }

    /// The most attempts, the first included. 0 counts as 1.
    pub const fn attempts(mut self, attempts: u32) -> Self {
        self.attempts = attempts;
        self
    }

    /// No new attempt starts after this long.
    pub const fn deadline(mut self, deadline: Duration) -> Self {
        self.deadline = deadline;
        self
    }

    /// Pauses double from `first` up to `longest`. Each is shortened by up to half, at random.
    pub const fn backoff(mut self, first: Duration, longest: Duration) -> Self {
        self.first_pause = first;
        self.longest_pause = longest;
        self
    }

    /// The default for riding out a fault. A failover takes longer than a reconnect.
    pub(crate) fn for_topology(fails_over: bool) -> Self {
        let patient = Self::new().attempts(1000).deadline(Duration::from_secs(60));
        if fails_over { patient } else { Self::new() }
    }

    /// For a caller that reports an outage and then waits it out. It still covers a cut or a redirect.
    pub(crate) fn brief(self) -> Self {
        Self { deadline: self.deadline.min(Duration::from_secs(1)), ends_at_timeout: true, ..self }
    }

    /// About how long it can go on.
    pub(crate) fn longest(&self) -> Duration {
        self.deadline
    }

    pub(crate) fn pause_after(&self, failures: u32) -> Duration {
        let factor = 1 << failures.saturating_sub(1).min(30);
        let full = self.first_pause.saturating_mul(factor).min(self.longest_pause);
        full / 1000 * fastrand::u32(500..=1000)
    }
}

impl Default for Retry {
    fn default() -> Self {
        Self::new()
    }
}

/// What is left of a [`Retry`].
#[derive(Debug)]
pub(crate) struct Budget {
    retry: Retry,
    started: Instant,
    failures: u32,
}

impl Budget {
    pub(crate) fn start(retry: Retry) -> Self {
        Self::start_at(retry, Instant::now())
    }

    pub(crate) fn start_at(retry: Retry, now: Instant) -> Self {
        Self { retry, started: now, failures: 0 }
    }

    pub(crate) fn failures(&self) -> u32 {
        self.failures
    }

    /// Counts a failed attempt whose time another budget bounds. False if it was the last.
    pub(crate) fn count_attempt(&mut self) -> bool {
        self.failures = self.failures.saturating_add(1);
        self.failures < self.retry.attempts
    }

    /// Counts a failed attempt. Returns the pause before the next, or `None` if there is none.
    pub(crate) fn spend(&mut self) -> Option<Duration> {
        self.spend_at(Instant::now())
    }

    pub(crate) fn spend_at(&mut self, now: Instant) -> Option<Duration> {
        self.failures = self.failures.saturating_add(1);
        let left =
            self.retry.deadline.checked_sub(now - self.started).filter(|left| !left.is_zero())?;
        (self.failures < self.retry.attempts)
            .then(|| self.retry.pause_after(self.failures).min(left))
    }

    /// As [`spend`](Self::spend), where the peer has asked for a pause.
    #[cfg(feature = "http")]
    pub(crate) fn spend_at_least(&mut self, asked: Duration) -> Option<Duration> {
        let left = self.retry.deadline.saturating_sub(self.started.elapsed());
        self.spend().filter(|_| asked <= left).map(|pause| pause.max(asked))
    }

    /// Counts a failed attempt and waits out the pause. False if the budget is used up.
    pub(crate) async fn pause(&mut self) -> bool {
        let Some(pause) = self.spend() else { return false };
        tokio::time::sleep(pause).await;
        true
    }
}

/// `start + wait`, where a wait too long for the clock means "not in this process's life".
pub(crate) fn after<T: std::ops::Add<Duration, Output = T>>(start: T, wait: Duration) -> T {
    start + wait.min(Duration::from_secs(86_400 * 365 * 10))
}
