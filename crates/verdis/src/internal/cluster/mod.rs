//! A whole Cluster as one connection, for a [`Conversation`](super::Conversation) that hides the Cluster.
//!
//! Commands go to their nodes, and replies come back in the order of the commands. The session acts on
//! redirects and cuts, since only it knows what is safe to send again.
//!
//! | File | Job |
//! |---|---|
//! | `nodes` | what all clients share: the slot map, and which masters are down |
//! | `link` | one client's connections, and the order of their replies |
//! | `routing` | which of those connections a command goes to |
//! | `lane` | one of them, with its wait for replicas |
//! | `merge` | makes one reply of several, and one SCAN of each master's |

mod lane;
mod link;
mod merge;
mod nodes;
mod routing;

pub use link::ClusterLink;
pub(super) use nodes::Nodes;
