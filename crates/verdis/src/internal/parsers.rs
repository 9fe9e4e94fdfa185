//! The library's parsers, for the proxy, tests and fuzz targets.

use crate::resp::{Frames, Reply};

/// The replies in `frames`, which must be whole.
pub fn replies_in(frames: &[u8]) -> impl Iterator<Item = Reply<'_>> {
    Frames::new(frames)
}

/// The pushes in `frames`, also those inside arrays.
pub fn pushes_in(frames: &[u8]) -> Vec<Reply<'_>> {
    Reply::pushes_in(frames)
}

/// The whole line of an error reply.
pub fn error_line(reply: Reply<'_>) -> Option<&[u8]> {
    reply.as_error()
}
