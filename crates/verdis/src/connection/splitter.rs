//! Cuts a stream of bytes into frames, for drivers outside this crate.

use bytes::{Bytes, BytesMut};

use crate::resp::Scanner;
use crate::verdict::{Cause, Error};

const LARGE_BYTES: usize = 4 << 20;
/// Room for what follows a large string, so that the last read does not grow the buffer.
const SPARE_BYTES: usize = 128 << 10;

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
        let string_end = std::mem::take(&mut self.scanner.string_end);
        if !reserve_for_string(&mut self.buffer, string_end, 2) {
            return Err(Error::new(Cause::Protocol, "there is not enough memory for a reply"));
        }
        Ok(frame.map(|frame| take_front(&mut self.buffer, frame.len)))
    }
}

/// Makes room for a large string that will end at `end`, since growing step by step could take twice the
/// memory. False if the system would not give enough for that many `copies` of it.
pub fn reserve_for_string(buffer: &mut BytesMut, end: usize, copies: usize) -> bool {
    if end < LARGE_BYTES || end + SPARE_BYTES / 2 <= buffer.capacity() {
        return true;
    }
    // Many large strings in one frame must not copy it again and again.
    let size = end.max(buffer.len() + buffer.len() / 2).saturating_add(SPARE_BYTES);
    let mut larger = Vec::new();
    if Vec::<u8>::new().try_reserve_exact(end.saturating_mul(copies)).is_err()
        || larger.try_reserve_exact(size).is_err()
    {
        return false;
    }
    larger.extend_from_slice(buffer);
    *buffer = Bytes::from(larger).into();
    true
}

/// The first `len` bytes. If they are many, the rest does not keep their memory alive.
pub fn take_front(buffer: &mut BytesMut, len: usize) -> Bytes {
    let front = buffer.split_to(len).freeze();
    if len >= LARGE_BYTES && buffer.len() < len {
        *buffer = BytesMut::from(&buffer[..]);
    }
    front
}
