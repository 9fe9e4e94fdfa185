//! The figures and the error that replays and consumers share.

/// Defines the shared getters of the `Summary` that is in scope, and its error `Incomplete`.
macro_rules! summary_api {
    () => {
        impl Summary {
            /// Entries that the sink took.
            #[must_use]
            pub fn delivered(&self) -> u64 {
                self.totals.delivered
            }

            /// Entries that were skipped because their key fields had been seen. A consumer also counts
            /// those that its group had applied, filtered out or sent to the dead letter before.
            #[must_use]
            pub fn duplicates(&self) -> u64 {
                self.totals.duplicates
            }

            /// Entries that a filter left out. A consumer acknowledges them.
            #[must_use]
            pub fn filtered(&self) -> u64 {
                self.totals.filtered
            }

            /// Entries that went to the dead letter, applied in part, or used up their deliveries.
            #[must_use]
            pub fn failed(&self) -> u64 {
                self.totals.failed
            }

            /// The fields and paths that a filter, key field or order names, and that no entry of this
            /// run had, as with a misspelt one. There are none if the run read no entry.
            pub fn absent_fields(&self) -> impl Iterator<Item = &[u8]> {
                self.totals.absent_fields()
            }

            /// The outage of the server or the sink that a follower or consumer is waiting out.
            #[must_use]
            pub fn outage(&self) -> Option<&Error> {
                self.outages.error()
            }

            /// How many outages this run has met.
            #[must_use]
            pub fn outages(&self) -> u64 {
                self.outages.count
            }

            /// How many gaps this run has met, which can be more than [`gaps`](Self::gaps) lists.
            #[must_use]
            pub fn gap_count(&self) -> u64 {
                self.gap_count
            }

            /// The key of the stream that has this gap.
            #[must_use]
            pub fn stream_of(&self, gap: &Gap) -> &[u8] {
                self.keys.get(gap.1).map_or(&[], Vec::as_slice)
            }

            /// The keys of the streams that are read. A replay delivers equal ids in this order.
            pub fn streams(&self) -> impl ExactSizeIterator<Item = &[u8]> {
                self.keys.iter().map(Vec::as_slice)
            }

            pub(super) fn into_result(self, result: Result<(), Error>) -> Result<Self, Incomplete> {
                match result {
                    Ok(()) => Ok(self),
                    Err(error) => Err(Incomplete { error, summary: Some(Box::new(self)) }),
                }
            }
        }

        /// Why a run ended with an error, together with the [`Summary`] of what it had done.
        #[derive(Clone, Debug)]
        pub struct Incomplete {
            error: Error,
            summary: Option<Box<Summary>>,
        }

        impl Incomplete {
            /// The reason. Its cause is [`Gap`](crate::Cause::Gap) if entries are missing,
            /// [`Sink`](crate::Cause::Sink) if one failed and no dead letter took it, and
            /// [`RolledBack`](crate::Cause::RolledBack) if the target has lost effects. In a replay, its
            /// verdict is `Unknown` if a page may have been committed; resuming the job settles that.
            #[must_use]
            pub fn error(&self) -> &Error {
                &self.error
            }

            /// What was done. `None` if the run never started.
            #[must_use]
            pub fn summary(&self) -> Option<&Summary> {
                self.summary.as_deref()
            }
        }

        impl From<Error> for Incomplete {
            fn from(error: Error) -> Self {
                Self { error, summary: None }
            }
        }

        impl From<Incomplete> for Error {
            fn from(incomplete: Incomplete) -> Self {
                incomplete.error
            }
        }

        impl std::fmt::Display for Incomplete {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                self.error.fmt(f)
            }
        }

        impl std::error::Error for Incomplete {}
    };
}
pub(super) use summary_api;
