//! Why something has no answer.

use std::fmt;

macro_rules! causes {
    ($($(#[$doc:meta])* $variant:ident $name:literal $text:literal,)*) => {
        /// Why an operation is `Unknown` or `NotRun`, or why a call gave an [`Error`](crate::Error).
        ///
        /// A cause never says whether something ran. Only the [`Verdict`](crate::Verdict) does.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Cause {
            $($(#[$doc])* $variant,)*
        }

        impl Cause {
            /// The name used in JSON and logs, such as `timeout` or `receipt_expired`.
            #[must_use]
            pub fn as_str(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }

            fn describe(self) -> &'static str {
                match self { $(Self::$variant => $text,)* }
            }
        }
    };
}

causes! {
    /// The server was silent for longer than the timeout, or a deadline passed.
    Timeout "timeout" "the server did not answer in time",
    /// The connection was closed or reset.
    Closed "closed" "the connection was closed",
    /// No connection could be made.
    Unreachable "unreachable" "the server cannot be reached",
    /// The server sent a malformed, oversized or unexpected frame.
    Protocol "protocol" "the server sent something unexpected",
    /// The login or a TLS certificate was not accepted.
    Credentials "credentials" "the credentials were not accepted",
    /// The server refused a step that Verdis needs, such as SELECT, MULTI or WATCH.
    Denied "denied" "the server refused a step that Verdis needs",
    /// Verdis refused the input: a setting, a command, a key or a time.
    Invalid "invalid" "the input was refused",
    /// The server or a stored format is of a version that cannot do this.
    Unsupported "unsupported" "this version is not supported",
    /// Every connection of the pool stayed in use.
    PoolExhausted "pool_exhausted" "no connection became free in time",
    /// The caller stopped the work or dropped its future.
    Cancelled "cancelled" "the work was stopped",
    /// Its group, transaction or batch was refused as a whole.
    Aborted "aborted" "its group was refused as a whole",
    /// A later attempt failed or said no, but an earlier one may have run.
    EarlierAttempt "earlier_attempt" "an earlier attempt may have run",
    /// Its id was voided.
    Voided "voided" "its id was voided",
    /// There is no receipt, but one would have expired by now.
    ReceiptExpired "receipt_expired" "there is no receipt, but it may have expired",
    /// There is no receipt, but the server may have evicted it.
    ReceiptEvicted "receipt_evicted" "there is no receipt, but the server may have evicted it",
    /// There is no receipt, and INFO or TIME is denied, so that proves nothing.
    ReceiptUnverifiable "receipt_unverifiable"
        "there is no receipt, and without INFO and TIME that proves nothing",
    /// It was in doubt when its session's key was lost, as to an eviction, a flush or a restart.
    SessionLost "session_lost" "the session's key is gone, so the server cannot tell",
    /// It ran, but its reply was too large for the receipt, was released, is a number that Lua
    /// would round, or could not pass through a script.
    ReplyNotKept "reply_not_kept" "it ran, but its reply was not kept",
    /// The server no longer holds writes that it confirmed, as after a failover.
    RolledBack "rolled_back" "the server no longer holds earlier writes of this job",
    /// The server answered with an error.
    Failed "failed" "the server answered with an error",
    /// The reply says no.
    Unmet "unmet" "the success condition was not met",
    /// Watched keys kept changing until the retry budget was used up.
    Conflict "conflict" "a watched key was touched",
    /// Another call has already committed a transaction with this id.
    AlreadyCommitted "already_committed" "another call has already committed this id",
    /// A replay's sink or checkpoint store failed, or one of its entries did.
    Sink "sink" "the sink failed",
    /// Entries of a replay's window are, or may be, missing from the stream.
    Gap "gap" "entries of the window may be missing",
}

impl Cause {
    /// Whether another connection could do better.
    pub(crate) fn is_transient(self) -> bool {
        matches!(self, Self::Timeout | Self::Closed | Self::Unreachable | Self::Protocol)
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.describe())
    }
}
