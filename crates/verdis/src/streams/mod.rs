//! Reading streams. `replay` and `consume` take entries in, and share all that lies below them.
//!
//! | Module | Job | Uses |
//! |---|---|---|
//! | `entry` | entries, ids, times, filters, and why an entry failed | |
//! | `waiter` | waits on the server for new entries | `entry` |
//! | `sink` | pages, the checkpoint or tally that commits with them, and the sinks | `entry` |
//! | `replay`, `consume` | read a window, or a consumer group | all three |

pub mod consume;
pub(crate) mod entry;
pub mod replay;
pub(crate) mod sink;
mod waiter;
