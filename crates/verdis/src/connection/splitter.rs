//! Cuts a stream of bytes into frames, for drivers outside this crate.

use bytes::{Bytes, BytesMut};

use crate::resp::Scanner;
use crate::verdict::{Cause, Error};

/// Collects what a socket gives, and hands out whole frames.
#[derive(Debug)]
pub struct Splitter {
    scanner: Scanner,
    buffer: BytesMut,
}

impl Splitter {
    /// A larger frame is an error.
    #[must_use]
    pub fn new(max_frame_bytes: usize) -> Self {
        Self { scanner: Scanner::relaying(max_frame_bytes), buffer: BytesMut::new() }
    }

    /// The bytes that are not yet handed out. Append to it, and change nothing else.
    pub fn buffer(&mut self) -> &mut BytesMut {
        &mut self.buffer
    }

    /// The next whole frame. One that starts with `>` is a push.
    ///
    /// # Errors
    /// If the bytes are not RESP, or the frame is too large. Nothing after that can be read.
    pub fn next_frame(&mut self) -> Result<Option<Bytes>, Error> {
        let frame =
            self.scanner.scan(&self.buffer).map_err(|why| Error::new(Cause::Protocol, why))?;
        Ok(frame.map(|frame| self.buffer.split_to(frame.len).freeze()))
    }
}
