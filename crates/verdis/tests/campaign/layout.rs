//! The keys that the campaign uses, and how the truth is read from them without the library.

use redis::Cmd;
use testkit::Server;

use crate::history::{Effect, Truth};

/// Few enough that operations of one batch often share a key, which limits what may be resent.
const HASHES: i64 = 16;
/// Few enough that transactions conflict.
pub(crate) const COUNTERS: usize = 6;
pub(crate) const STREAM: &str = "entries";
pub(crate) const ENTRIES: u64 = 1000;

pub(crate) fn hash(effect: Effect) -> String {
    format!("effects:{}", effect % HASHES)
}

pub(crate) fn counter(number: usize) -> String {
    format!("counter:{number}")
}

pub(crate) fn write(effect: Effect) -> Cmd {
    Cmd::hincr(hash(effect), effect, effect)
}

pub(crate) fn read_truth(server: &Server) -> Truth {
    let fields = |number| server.query::<Vec<(Effect, i64)>>(&format!("HGETALL {}", hash(number)));
    Truth {
        sums: (0..HASHES).flat_map(fields).collect(),
        counters: (0..COUNTERS).map(|number| server.number(&counter(number))).collect(),
    }
}
