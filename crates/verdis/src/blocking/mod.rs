//! Batches, receipts, transactions, replays and consumers without async.
//!
//! ```no_run
//! # fn example(url: &str) -> Result<(), verdis::Error> {
//! use verdis::{blocking::Client, redis::{Cmd, Commands}};
//!
//! let client = Client::connect(url)?;
//! client.run(Cmd::set("verdis-demo:limit", 10)).to_result()?;
//! let outcome = client.transaction(["verdis-demo:limit"]).run(|tx| {
//!     let old: i64 = tx.get("verdis-demo:limit")?;
//!     tx.queue(Cmd::set("verdis-demo:limit", old * 2));
//!     Ok(old)
//! });
//! # Ok(()) }
//! ```
//!
//! Each call waits for its async namesake. One background thread serves the sockets of all blocking
//! clients. A call from async code works, but holds up that thread's other tasks as any blocking
//! call does.

mod client;
mod connection_like;
mod runtime;
mod streams;
mod transaction;

pub use client::{BatchStream, Client};
pub use connection_like::Once;
pub use streams::{Consume, Replay};
pub use transaction::{Transaction, Tx};

/// Completes once `should_stop` says so.
async fn until(mut should_stop: impl FnMut() -> bool) {
    while !should_stop() {
        tokio::time::sleep(std::time::Duration::from_millis(20)).await;
    }
}

/// Defines setters that hand their arguments to the async type in the field `inner`.
macro_rules! forward_setters {
    ($owner:literal: $(fn $name:ident($($argument:ident: $type:ty),*);)*) => {$(
        #[doc = concat!("See [the async `", stringify!($name), "`](crate::", $owner, "::", stringify!($name), ").")]
        pub fn $name(self, $($argument: $type),*) -> Self {
            Self { inner: self.inner.$name($($argument),*), ..self }
        }
    )*};
}
use forward_setters;
