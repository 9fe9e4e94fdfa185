//! Ids and values that a forked child must not share with its parent.

use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::SystemTime;

use crate::verdict::{Cause, Error};

/// Numbers that differ between calls, also across processes: a receipt records which call wrote it.
pub(crate) struct Ids(AtomicU64);

impl Ids {
    pub(crate) fn new() -> Result<Self, Error> {
        let start = getrandom::u64().map_err(|error| {
            Error::new(Cause::Unsupported, format_args!("no randomness: {error}"))
        })?;
        Ok(Self(AtomicU64::new(start)))
    }

    /// Another run of numbers, far from this one and different in every process.
    pub(crate) fn for_this_process(&self) -> Self {
        let source = (self.next(), std::process::id(), SystemTime::now());
        Self(AtomicU64::new(RandomState::new().hash_one(source)))
    }

    pub(crate) fn next(&self) -> u64 {
        self.0.fetch_add(1, Ordering::Relaxed)
    }
}

/// A value that a forked child replaces with its own. It takes no lock, because a lock that another
/// thread holds during a fork stays locked in the child for ever.
pub(crate) struct PerProcess<T> {
    maker: forkguard::Guard,
    /// `None` only while it is being dropped.
    value: Option<T>,
    in_child: OnceLock<Box<Self>>,
}

impl<T> PerProcess<T> {
    pub(crate) fn new(value: T) -> Self {
        Self { maker: forkguard::new(), value: Some(value), in_child: OnceLock::new() }
    }

    #[inline]
    pub(crate) fn get(&self, make: &impl Fn() -> T) -> &T {
        match &self.value {
            Some(value) if !self.maker.clone().detected_fork() => value,
            _ => self.in_child.get_or_init(|| Box::new(Self::new(make()))).get(make),
        }
    }
}

impl<T> Drop for PerProcess<T> {
    /// A child leaks its parent's value: dropping it would call into a runtime that has no threads.
    fn drop(&mut self) {
        if self.maker.detected_fork() {
            std::mem::forget(self.value.take());
        }
    }
}

/// No lock here guards state that a panic could leave half changed.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
