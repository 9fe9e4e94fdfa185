//! Sessions: every write applies once and in order, with no id from the caller. Only `driver` has I/O or a clock.
//!
//! A session is a key on the server and a rising number. Writes travel inside numbered calls of a script,
//! which applies each number once and keeps its replies, so a call can be sent again after any fault.
//!
//! | File | Decides |
//! |---|---|
//! | `item` | how a command may travel |
//! | `queue`, `packing`, `encode` | what is sent next, and in which form |
//! | `answers`, `call_answers`, `refusals` | what each reply, error and cut means |
//! | `key`, `spare_keys` | a session's key and its numbers, and who uses it next |
//! | `call`, `short_cut`, `script_answer` | what its script is told, and what that says |
//! | `sources` | how a user's script becomes known |
//! | `multi` | how to guard what a script cannot hold |
//! | `shared` | when the writes of many connections share a call |
//! | `pop` | how a blocking pop is split, so that a cut loses nothing |
//! | `wait` | when WAIT must not vouch for earlier writes |
//! | `shape`, `own_keys` | how replies look outside a script, and without a session |
//! | `conversation` | all this for another client's connection, with its SELECT, WATCH and MULTI |
//! | `driver` | nothing: it moves the bytes of a Rust client's sessions |

mod answers;
mod call;
mod call_answers;
mod conversation;
pub(crate) mod driver;
mod encode;
mod item;
mod key;
#[cfg(test)]
mod model;
mod multi;
mod own_keys;
mod packing;
mod pop;
mod queue;
mod queued;
mod refusals;
mod script_answer;
mod shape;
mod shared;
mod short_cut;
mod sources;
mod spare_keys;
mod wait;

use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, AtomicU16};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

pub use conversation::{Abandoned, Acceptance, Conversation, Counts, Failure, Polling};
use item::Item;
pub(crate) use item::{each_key, writes_data};
pub(crate) use pop::Pop;
pub use pop::{PutBack, Watcher};
pub(crate) use queue::Session;
pub(crate) use queued::ItemEnd;
pub(crate) use refusals::UNSERVED;
pub(crate) use shape::{ABORTED, NOT_KEPT, error as write_error};
pub use shared::SharedCalls;
#[cfg(feature = "drill")]
pub(crate) use short_cut::names_in_short_cut;

use crate::connection::{Retry, lock};
use crate::receipt::Scripts;
use crate::resp::Arguments;
use crate::verdict::{CommandTable, Error, Traits};

const MAX_SCRIPTS_SENT: usize = 2000;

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
    /// Its clients see one server, so no redirect reaches them.
    pub hides_cluster: bool,
    /// The slot for their writes without keys. Its owner is up.
    pub(crate) home_slot: Arc<AtomicU16>,
    /// Sentinel or the Cluster names the next master, so a READONLY is never the last word.
    pub fails_over: bool,
    /// Where scripts are denied, writes go bare and do not fail.
    pub allows_at_most_once: bool,
    /// With `false`, no write is guarded. Only the connection's state is followed.
    pub guards_writes: bool,
    /// A lone EVALSHA of an unknown script may get one NOSCRIPT, so that its client sends the source.
    pub asks_for_sources: bool,
    /// Empty until a login that may run COMMAND has asked for it.
    pub(crate) table: OnceLock<Arc<CommandTable>>,
    /// The address has taken writes, so a READONLY from it can mean that the address is about to move.
    pub(crate) was_master: AtomicBool,
    pub(crate) scripts: Arc<Mutex<Scripts>>,
    /// The digests of the scripts whose text has been sent since the last NOSCRIPT.
    pub(crate) scripts_sent: Mutex<HashSet<String>>,
    pub(crate) spare_keys: spare_keys::SpareKeys,
}

impl Rules {
    /// Makes a script's source known, so that EVALSHA of it runs once.
    pub fn learn_script(&self, source: &[u8]) {
        lock(&self.scripts).learn(source);
    }

    /// Whether `command` is an EVALSHA of a script whose source is not known.
    #[must_use]
    pub fn lacks_source(&self, command: &[u8]) -> bool {
        let mut words = Arguments::new(command);
        words.next().is_some_and(|name| name.eq_ignore_ascii_case(b"EVALSHA"))
            && words.next().is_some_and(|digest| lock(&self.scripts).named(digest).is_none())
    }

    /// Returns whether the server may still lack this script, and takes it that its text is sent now.
    fn note_script_sent(&self, digest: &str) -> bool {
        let mut sent = lock(&self.scripts_sent);
        if sent.len() == MAX_SCRIPTS_SENT {
            sent.clear();
        }
        !sent.contains(digest) && sent.insert(digest.to_owned())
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
            hides_cluster: false,
            home_slot: Arc::default(),
            fails_over: false,
            allows_at_most_once: false,
            guards_writes: true,
            asks_for_sources: true,
            table: OnceLock::new(),
            was_master: AtomicBool::new(false),
            scripts: Arc::default(),
            scripts_sent: Mutex::default(),
            spare_keys: spare_keys::SpareKeys::default(),
        }
    }
}

/// The first of a run of key names that no other session anywhere has.
fn random_id() -> Result<u128, Error> {
    let half = || crate::process::Ids::new().map(|ids| u128::from(ids.next()));
    Ok(half()? << 64 | half()?)
}
