//! redis-rs's blocking connection trait, on top of its async one.

use redis::aio::ConnectionLike as Async;
use redis::{Cmd, ConnectionLike, Pipeline, RedisResult, Value};

use super::runtime::Runtime;
use super::{Client, Tx};
use crate::resp::{Frames, Reply};

/// The blocking form of [`verdis::Once`](crate::Once).
#[derive(Clone, Debug)]
#[must_use = "it sends nothing until a command is called on it"]
pub struct Once {
    pub(super) inner: crate::Once,
    pub(super) runtime: Runtime,
}

/// redis-rs hands a blocking connection its commands already encoded.
fn unpack(packed: &[u8], offset: usize) -> Pipeline {
    let mut pipeline = Pipeline::new();
    // Only an atomic pipeline skips replies: those to its MULTI and its queued commands.
    let inside = if offset == 0 { 0..usize::MAX } else { 1..offset };
    for frame in Frames::new(packed).take(inside.end).skip(inside.start) {
        let mut command = Cmd::new();
        frame.elements().filter_map(Reply::as_bytes).for_each(|bytes| _ = command.arg(bytes));
        pipeline.add_command(command);
    }
    if offset > 0 {
        pipeline.atomic();
    }
    pipeline
}

macro_rules! connection_like {
    ($($type:ty: $is_open:expr;)*) => {$(
        impl ConnectionLike for $type {
            fn req_command(&mut self, command: &Cmd) -> RedisResult<Value> {
                self.runtime.wait(self.inner.req_packed_command(command))
            }

            fn req_packed_command(&mut self, packed: &[u8]) -> RedisResult<Value> {
                Ok(self.req_packed_commands(packed, 0, 1)?.pop().unwrap_or(Value::Nil))
            }

            fn req_packed_commands(&mut self, packed: &[u8], offset: usize, count: usize) -> RedisResult<Vec<Value>> {
                self.runtime.wait(self.inner.req_packed_commands(&unpack(packed, offset), offset, count))
            }

            fn get_db(&self) -> i64 {
                self.inner.get_db()
            }

            fn check_connection(&mut self) -> bool {
                self.is_open()
            }

            fn is_open(&self) -> bool {
                $is_open(self)
            }
        }
    )*};
}

// A client reconnects by itself, so it is never closed for good.
connection_like! {
    Client: |_| true;
    Once: |_| true;
    Tx: |tx: &Tx| !tx.inner.is_interrupted();
}
