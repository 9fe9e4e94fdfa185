//! All that Verdis's other crates share with this one. It can change in any release.

mod cluster;
mod jobs;
mod link;
mod metrics;
mod packed;
mod parsers;
mod probe;
mod process;
mod server_link;
mod stop;
mod streams;
mod subscriptions;
mod upstream;

pub use cluster::ClusterLink;
pub use jobs::*;
pub use link::{Link, make_room};
pub use metrics::{Histogram, Number};
pub use packed::*;
pub use parsers::*;
pub use probe::Probe;
pub use process::*;
pub use server_link::ServerLink;
pub use stop::Stop;
pub use streams::*;
pub use subscriptions::{Addressee, Subscriptions};
pub use upstream::{Layout, Setup, Upstream};

pub use crate::batch::run_within;
pub use crate::connection::{Replicas, Splitter, Witness, reserve_for_string, take_front};
pub use crate::doctor::survey::is_doctors_greeting;
#[cfg(feature = "drill")]
pub use crate::drill::{census::*, comparison::*};
pub use crate::monitor::{KeyEvent, Monitor, SeenCommand, Sighting};
pub use crate::pace::Pace;
pub use crate::resp::unquote;
pub use crate::session::{
    Abandoned, Acceptance, Conversation, Counts, Failure, Polling, PutBack, Rules, SharedCalls,
    Watcher,
};
pub use crate::stats::{Counters, Event};
pub use crate::transaction::limit_faults;
use crate::verdict::{Cause, Error, ErrorClass, State};
pub use crate::verdict::{SessionError, ends_doubt, server_error_codes};

/// Whether any other command would have failed with this code too.
#[must_use]
pub fn is_outage_code(code: &str) -> bool {
    ErrorClass::of(code).is_outage()
}

/// Whether this code is about the server's state, so that nothing ran and a later try may work.
#[must_use]
pub fn may_pass(code: &str) -> bool {
    State::of(code).is_some()
}

/// Whether another connection could do better.
#[must_use]
pub fn is_transient(error: &Error) -> bool {
    error.cause().is_transient()
}

/// An error with this cause and message.
pub fn error(cause: Cause, message: impl std::fmt::Display) -> Error {
    Error::new(cause, message)
}

/// A monitor for each master, none of them started.
pub async fn monitors(client: &crate::Client) -> Result<Vec<Monitor>, Error> {
    Monitor::of_masters(&client.context).await
}
