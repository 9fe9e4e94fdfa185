//! What a dead letter says about its entry, and what that means when it is delivered again. No I/O.

use super::{Entry, SinkError};

// The fields that an entry gains in a dead-letter stream.
const STREAM: &str = "verdis:stream";
pub(crate) const KEY: &str = "verdis:key";
const ERROR: &str = "verdis:error";
const EFFECTS_POSSIBLE: &str = "verdis:effects_possible";

impl Entry {
    /// The fields that it gains in a dead-letter stream.
    pub(crate) fn dead_letter_fields(
        &self,
        error: &SinkError,
        group: &str,
        deliveries: u64,
    ) -> Vec<(&'static str, Vec<u8>)> {
        let key = self.own_key().unwrap_or_else(|| self.key_from(&[]));
        let mut fields = vec![
            (STREAM, self.stream().to_vec()),
            ("verdis:id", self.id().to_string().into()),
            (KEY, key.into()),
            ("verdis:group", group.into()),
            ("verdis:deliveries", deliveries.to_string().into()),
            (ERROR, error.to_string().into()),
        ];
        if error.effects_possible() {
            fields.push((EFFECTS_POSSIBLE, b"1".to_vec()));
        }
        fields
    }

    /// Its idempotency key, unless it lacks a key field. All such entries would share one key.
    pub(crate) fn own_key(&self) -> Option<String> {
        let has_field = |name| matches!(self.lookup(name), Ok(Some(value)) if !value.is_empty());
        let is_own =
            self.original_key().is_some() || self.naming().key_fields.iter().all(has_field);
        is_own.then(|| self.idempotency_key())
    }

    /// If it is a dead letter, the idempotency key that it had when it failed.
    pub(crate) fn original_key(&self) -> Option<&str> {
        let in_fields = || self.text(KEY).filter(|key| Self::is_idempotency_key(key));
        self.naming().original_key.as_deref().or_else(in_fields)
    }

    /// Whether it is a dead letter, read from the stream at `key`. One that was copied back into its own
    /// stream is an entry again.
    pub(crate) fn is_dead_letter_in(&self, key: &[u8]) -> bool {
        self.get(STREAM).is_some_and(|own| own != key) && self.get(ERROR).is_some()
    }

    /// Whether it is the dead letter of an entry that applied in part.
    pub(crate) fn effects_possible(&self) -> bool {
        self.naming().effects_possible || self.get(EFFECTS_POSSIBLE).is_some()
    }

    /// Fails if a Redis sink would double what has applied of it. A copy may be made as long as the mark
    /// is one of its fields, and so goes with it.
    pub(crate) fn check_not_in_part(&self, is_copy: bool) -> Result<(), SinkError> {
        let remedy = match self.get(EFFECTS_POSSIBLE) {
            Some(_) if !is_copy => "and leave this entry out",
            None if self.naming().effects_possible => {
                "and remove its line, or undo the others and remove effects_possible from the line"
            }
            _ => return Ok(()),
        };
        Err(SinkError::new(format_args!(
            "it is a dead letter of which some commands have applied, so running it would double them; run the missing ones by hand {remedy}"
        )))
    }
}
