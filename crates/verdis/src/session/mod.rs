//! Sessions: every write applies once and in order, with no id from the caller. No I/O, no clock.
//!
//! A session is a key on the server and a rising number. Writes travel inside numbered calls of a script,
//! which applies each number once and keeps its replies, so a call can be sent again after any fault.
//!
//! | File | Decides |
//! |---|---|
//! | `item` | how a command may travel |
//! | `queue` | what is sent next |
//! | `answers` | what each reply and each cut means |
//! | `key` | a session's key, its numbers, and the calls' bytes |
//! | `shape` | how replies look outside a script |
//! | `conversation` | all this for another client's connection, with its SELECT, WATCH and MULTI |

mod answers;
mod conversation;
mod item;
mod key;
#[cfg(test)]
mod model;
mod parcel;
mod queue;
mod shape;

use std::sync::{Arc, Mutex, OnceLock};

pub use conversation::{Acceptance, Conversation, Counts, Failure};
pub(crate) use item::Item;
pub(crate) use parcel::ItemEnd;
pub(crate) use queue::Session;
pub(crate) use shape::NOT_KEPT;

use crate::connection::{Retry, lock};
use crate::verdict::{CommandTable, Scripts};

/// What all the sessions of one client share: its settings, and what it has learnt.
#[derive(Debug)]
pub struct Rules {
    /// What the names of session keys start with.
    pub prefix: String,
    /// How long a fault is ridden out. Progress renews it.
    pub retry: Retry,
    /// Keys have slots, so there is a session key in each slot that is written.
    pub is_cluster: bool,
    /// Another server can take over, so a READONLY is a reason to reconnect and not an answer.
    pub fails_over: bool,
    /// Where scripts are denied, writes go bare and do not fail.
    pub allows_at_most_once: bool,
    /// With `false`, no write is guarded. Only the connection's state is followed.
    pub guards_writes: bool,
    /// `Some(None)` if the server will not give it.
    pub(crate) table: OnceLock<Option<Arc<CommandTable>>>,
    pub(crate) scripts: Arc<Mutex<Scripts>>,
}

impl Rules {
    /// Makes a script's source known, so that EVALSHA of it runs once.
    pub fn learn_script(&self, source: &[u8]) {
        lock(&self.scripts).learn(source);
    }

    fn table(&self) -> Option<&CommandTable> {
        self.table.get()?.as_deref()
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
            scripts: Arc::default(),
        }
    }
}
