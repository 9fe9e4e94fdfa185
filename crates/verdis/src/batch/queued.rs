//! The options of one operation or group.

use std::ops::Range;
use std::sync::Arc;

use super::Batch;
use super::builder::OperationOptions;
use crate::verdict::Condition;

/// The operation or group that was just pushed, for setting its options.
#[derive(Debug)]
pub struct Queued<'a> {
    pub(super) batch: &'a mut Batch,
    pub(super) range: Range<usize>,
}

impl Queued<'_> {
    /// Its index in the report; for a group, that of its first command.
    #[must_use]
    pub fn index(&self) -> usize {
        self.range.start
    }

    /// Gives it a business id that reports, logs and the audit trail show. It changes nothing else.
    pub fn label(self, id: impl AsRef<str>) -> Self {
        let id: Arc<str> = id.as_ref().into();
        self.annotate(|note| note.label = Some(id.clone()))
    }

    /// Applies it at most once under `id`, however often and from wherever it is sent, for as long
    /// as its receipt lasts. After a cut it is resent until it has a real verdict.
    ///
    /// The same id with the same commands returns the first replies, marked as a duplicate. With
    /// other commands it fails with the code `IDCONFLICT`.
    pub fn once(self, id: impl AsRef<str>) -> Self {
        let id: Arc<str> = id.as_ref().into();
        self.annotate(|note| note.once = Some(id.clone()))
    }

    /// Lets a once-operation take over its id from an earlier one that failed without any effect.
    pub fn supersede(self) -> Self {
        self.annotate(|note| note.supersede = true)
    }

    /// Declares that running it twice, or late, does no harm, so that it is resent after a cut.
    /// If the resend does not succeed, the verdict stays `Unknown`.
    pub fn safe_to_resend(self) -> Self {
        self.annotate(|note| note.safe_to_resend = true)
    }

    /// Replaces its success condition; for a group, that of every command.
    pub fn expect(self, condition: Condition) -> Self {
        self.annotate(move |note| note.condition = Some(condition.clone()))
    }

    pub(super) fn annotate(self, change: impl Fn(&mut OperationOptions)) -> Self {
        self.batch.needs_check = true;
        self.batch.ops[self.range.clone()]
            .iter_mut()
            .for_each(|op| change(op.note.get_or_insert_default()));
        self
    }
}
