//! Reading streams. `replay` and `consume` take entries in, and share all that lies below them.
//!
//! | Module | Job | Uses |
//! |---|---|---|
//! | `entry` | entries, ids, times, filters, and why an entry failed | |
//! | `requests` | builds commands on one key | `entry` |
//! | `waiter` | waits on the server for new entries | `entry` |
//! | `sink` | pages, the checkpoint or tally that commits with them, and the sinks | `entry` |
//! | `summary` | the figures and the error that replays and consumers share | |
//! | `replay`, `consume` | read a window, or a consumer group | all the others |

pub mod consume;
pub(crate) mod entry;
pub mod replay;
mod requests;
pub(crate) mod sink;
mod summary;
mod waiter;

/// Implements `Debug` with only the listed fields, since the others are closures or can hold secrets.
macro_rules! brief_debug {
    ($type:ident $(<$parameter:tt>)? $(, $this:ident => $($name:ident: $value:expr),+)?) => {
        impl$(<$parameter>)? std::fmt::Debug for $type$(<$parameter>)? {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                let mut fields = f.debug_struct(stringify!($type));
                $(let $this = self; $(fields.field(stringify!($name), &$value);)+)?
                fields.finish_non_exhaustive()
            }
        }
    };
}
use brief_debug;
