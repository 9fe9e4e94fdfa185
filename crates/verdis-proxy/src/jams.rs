//! Holds back a retry whose first attempt cannot be read to its end. No I/O.
//!
//! A pipeline that is longer than the proxy's buffer hides its client's hang-up behind its unread bytes.
//! So another pipeline that starts with the same bytes waits until the first has ended, one way or the other.

use std::sync::{Arc, Mutex, PoisonError, Weak};

/// The first bytes of a long pipeline. It counts as a jam for as long as its client keeps it.
pub(crate) type Head = Arc<[u8]>;

#[derive(Debug, Default)]
pub(crate) struct Jams(Mutex<Vec<Weak<[u8]>>>);

impl Jams {
    pub(crate) fn add(&self, head: &Head) {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).push(Arc::downgrade(head));
    }

    /// Whether a pipeline with the same head was jammed first.
    pub(crate) fn holds_back(&self, head: &Head) -> bool {
        let mut jams = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        jams.retain(|jam| jam.strong_count() > 0);
        let mut earlier =
            jams.iter().filter_map(Weak::upgrade).take_while(|jam| !Arc::ptr_eq(jam, head));
        earlier.any(|jam| jam == *head)
    }
}
