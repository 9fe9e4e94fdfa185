//! State that other layers keep for as long as one connection lives.

use std::any::Any;
use std::sync::OnceLock;

/// At most one value of each type. It is a list that only grows, so reading takes no lock.
#[derive(Debug, Default)]
pub(super) struct Attachments(OnceLock<(Box<dyn Any + Send + Sync>, Box<Attachments>)>);

impl Attachments {
    pub(super) fn get<T: Any + Default + Send + Sync>(&self) -> &T {
        let (first, rest) = self.0.get_or_init(|| (Box::new(T::default()), Box::default()));
        first.downcast_ref().unwrap_or_else(|| rest.get())
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicBool, AtomicU8, Ordering::Relaxed};

    use super::Attachments;

    #[test]
    fn each_type_keeps_a_value_of_its_own() {
        let attachments = Attachments::default();
        attachments.get::<AtomicU8>().store(7, Relaxed);
        assert!(!attachments.get::<AtomicBool>().swap(true, Relaxed));
        assert_eq!(attachments.get::<AtomicU8>().load(Relaxed), 7);
        assert!(attachments.get::<AtomicBool>().load(Relaxed));
    }
}
