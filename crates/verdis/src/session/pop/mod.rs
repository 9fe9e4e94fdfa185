//! Blocking pops that lose nothing. No I/O.
//!
//! A pop that is cut while it blocks loses its element. So it is split into two steps, which take turns:
//! a *take*, which pops without blocking inside a session's call, and a *wait*, which takes nothing for good.
//!
//! | A wait for | Is |
//! |---|---|
//! | the list that last had an element | BLMOVE into a held list of its own, which the next take empties first |
//! | other lists, and sorted sets | the same or an empty BLPOP, which the watcher ends with CLIENT UNBLOCK |
//! | the same, without a watcher | a short one, so that the pop polls |
//! | a move | BLMOVE from its source to the same end of that |
//! | streams | XREAD |
//!
//! | File | Job |
//! |---|---|
//! | `command` | reads a pop, and writes its steps and its reply |
//! | `put_back` | returns an element that was taken for a caller who has gone |
//! | `watcher` | tells the waiting pops of a process when their keys have elements |
//! | `../conversation/pops` | which step comes next |

mod command;
mod put_back;
mod watcher;

pub(crate) use command::Pop;
pub(super) use command::{Held, Stage, Take, Taken};
pub use put_back::PutBack;
pub use watcher::Watcher;
pub(super) use watcher::{Ticket, Waiter};
