//! Reads a file again, and gives out no byte that differs from the first reading.
//!
//! A file that is rewritten during a run could otherwise end in half a line, which is another command.

use std::cell::RefCell;
use std::io::{self, BufRead, Read};

const BLOCK_BYTES: u64 = 256 << 10;

pub(super) struct Unchanged<'a, R> {
    file: R,
    unread: u64,
    /// One per block that any reading has reached.
    digests: &'a RefCell<Vec<blake3::Hash>>,
    number: usize,
    block: Vec<u8>,
    consumed: usize,
}

impl<'a, R: Read> Unchanged<'a, R> {
    pub(super) fn new(file: R, len: u64, digests: &'a RefCell<Vec<blake3::Hash>>) -> Self {
        Self { file, unread: len, digests, number: 0, block: Vec::new(), consumed: 0 }
    }

    #[cold]
    fn read_block(&mut self) -> io::Result<()> {
        let len = self.unread.min(BLOCK_BYTES);
        let mut block = std::mem::take(&mut self.block);
        self.consumed = 0;
        block.clear();
        self.file.by_ref().take(len).read_to_end(&mut block)?;
        let digest = blake3::hash(&block);
        let mut digests = self.digests.borrow_mut();
        if digests.len() == self.number {
            digests.push(digest);
        }
        if block.len() as u64 != len || digests[self.number] != digest {
            return Err(io::Error::other("it changed while it was being read"));
        }
        self.block = block;
        self.unread -= len;
        self.number += 1;
        Ok(())
    }
}

impl<R: Read> BufRead for Unchanged<'_, R> {
    #[inline]
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.consumed == self.block.len() && self.unread > 0 {
            self.read_block()?;
        }
        Ok(&self.block[self.consumed..])
    }

    #[inline]
    fn consume(&mut self, bytes: usize) {
        self.consumed += bytes;
    }
}

impl<R: Read> Read for Unchanged<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let bytes = self.fill_buf()?.read(buffer)?;
        self.consume(bytes);
        Ok(bytes)
    }
}
