//! A setting that can be replaced while connections use it.

use std::sync::{Arc, PoisonError, RwLock};

/// Clones share the value. Readers never wait for each other, so a fork cannot leave it locked.
#[derive(Clone)]
pub(crate) struct Renewable<T>(Arc<RwLock<T>>);

impl<T: Clone> Renewable<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(Arc::new(RwLock::new(value)))
    }

    pub(crate) fn get(&self) -> T {
        self.0.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub(crate) fn adopt(&self, newer: &Self) {
        let value = newer.get();
        *self.0.write().unwrap_or_else(PoisonError::into_inner) = value;
    }
}
