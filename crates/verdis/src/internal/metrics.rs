//! Numbers that one task counts and another reads.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

const BUCKET_SECONDS: [f64; 10] =
    [0.0001, 0.00025, 0.001, 0.0025, 0.01, 0.025, 0.1, 0.25, 1.0, 2.5];

/// A counter or a gauge.
#[derive(Debug, Default)]
pub struct Number(AtomicU64);

impl Number {
    pub fn add(&self, amount: u64) {
        self.0.fetch_add(amount, Relaxed);
    }

    pub fn set(&self, value: u64) {
        self.0.store(value, Relaxed);
    }

    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

#[derive(Debug, Default)]
pub struct Histogram {
    /// The last is for all that is longer.
    buckets: [Number; BUCKET_SECONDS.len() + 1],
    micros: Number,
}

impl Histogram {
    pub fn record(&self, time: Duration) {
        self.buckets[BUCKET_SECONDS.partition_point(|&limit| limit < time.as_secs_f64())].add(1);
        self.micros.add(time.as_micros().try_into().unwrap_or(0));
    }

    /// Each bucket's upper limit in seconds, and the count of that bucket alone.
    pub fn buckets(&self) -> impl Iterator<Item = (f64, u64)> {
        BUCKET_SECONDS.into_iter().chain([f64::INFINITY]).zip(self.buckets.iter().map(Number::get))
    }

    pub fn sum(&self) -> Duration {
        Duration::from_micros(self.micros.get())
    }
}
