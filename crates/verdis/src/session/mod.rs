//! Sessions: every write applies once and in order, with no id from the caller. Only `driver` has I/O or a clock.
//!
//! A session is a key on the server and a rising number. Writes travel inside numbered calls of a script,
//! which applies each number once and keeps its replies, so a call can be sent again after any fault.
//!
//! | File | Decides |
//! |---|---|
//! | `item` | how a command may travel |
//! | `queue`, `encode` | what is sent next, and in which form |
//! | `answers`, `refusals` | what each reply, error and cut means |
//! | `key`, `script_answer` | a session's key, its numbers, and what its script is told and says |
//! | `wait` | when WAIT must not vouch for earlier writes |
//! | `shape` | how replies look outside a script |
//! | `conversation` | all this for another client's connection, with its SELECT, WATCH and MULTI |
//! | `driver` | nothing: it moves the bytes of a Rust client's sessions |

mod answers;
mod conversation;
pub(crate) mod driver;
mod encode;
mod item;
mod key;
#[cfg(test)]
mod model;
mod queue;
mod queued;
mod refusals;
mod script_answer;
mod shape;
mod wait;

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

pub use conversation::{Abandoned, Acceptance, Conversation, Counts, Failure};
pub(crate) use item::Item;
pub(crate) use queue::Session;
pub(crate) use queued::ItemEnd;
pub(crate) use shape::NOT_KEPT;

use crate::connection::{Retry, lock};
use crate::resp::Arguments;
use crate::verdict::{CommandTable, Scripts, Traits};

/// What all the sessions of one client share: its settings, and what it has learnt.
#[derive(Debug)]
pub struct Rules {
    /// What the names of session keys start with.
    pub prefix: String,
    /// How long a fault is ridden out. Progress renews it. Without a deadline, the driver gives up when
    /// its caller does.
    pub retry: Retry,
    /// Keys have slots, so there is a session key in each slot that is written.
    pub is_cluster: bool,
    /// Sentinel or the Cluster names the next master, so a READONLY is never the last word.
    pub fails_over: bool,
    /// Where scripts are denied, writes go bare and do not fail.
    pub allows_at_most_once: bool,
    /// With `false`, no write is guarded. Only the connection's state is followed.
    pub guards_writes: bool,
    /// Empty until a login that may run COMMAND has asked for it.
    pub(crate) table: OnceLock<Arc<CommandTable>>,
    /// The address has taken writes, so a READONLY from it can mean that the address is about to move.
    pub(crate) was_master: AtomicBool,
    pub(crate) scripts: Arc<Mutex<Scripts>>,
}

impl Rules {
    /// Makes a script's source known, so that EVALSHA of it runs once.
    pub fn learn_script(&self, source: &[u8]) {
        lock(&self.scripts).learn(source);
    }

    fn table(&self) -> Option<&CommandTable> {
        self.table.get().map(Arc::as_ref)
    }

    /// `None` for a command that the server's table lacks.
    fn traits(&self, command: &Arguments<'_>) -> Option<Traits> {
        self.table().map_or_else(|| Some(Traits::assumed(command)), |table| table.traits(command))
    }

    fn has_deadline(&self) -> bool {
        self.retry.longest() != Duration::MAX
    }

    /// A key must outlast every retry of a call that is sent at half its lifetime.
    fn key_lifetime(&self) -> Duration {
        let retries = if self.has_deadline() { self.retry.longest() } else { Duration::ZERO };
        retries.saturating_mul(4).clamp(Duration::from_secs(300), Duration::from_secs(86_400))
    }
}

impl Default for Rules {
    /// For one server.
    fn default() -> Self {
        Self {
            prefix: "verdis:".to_owned(),
            retry: Retry::new(),
            is_cluster: false,
            fails_over: false,
            allows_at_most_once: false,
            guards_writes: true,
            table: OnceLock::new(),
            was_master: AtomicBool::new(false),
            scripts: Arc::default(),
        }
    }
}
