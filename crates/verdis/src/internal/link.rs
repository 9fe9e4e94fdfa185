//! One socket to the server, whose user decides what is sent and what the frames mean.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use bytes::{Bytes, BytesMut};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::connection::{Address, Request, Socket, Splitter, Witness, broken};
use crate::topology::Mastership;
use crate::{Cause, Error};

/// A connection that is logged in and set up.
pub struct Link {
    socket: Socket,
    pub(super) address: Address,
    incoming: Splitter,
    outgoing: Vec<u8>,
    /// How much of `outgoing` the socket has taken.
    written: usize,
    needs_flush: bool,
    /// Behind Sentinel, with a future that ends when the server is replaced.
    mastership: Option<(Mastership, BoxFuture<'static, ()>)>,
    /// Behind Sentinel, it tells whether the server is cut off.
    pub witness: Option<Witness>,
}

impl Link {
    pub(super) fn new(
        socket: Socket,
        max_reply_bytes: usize,
        address: Address,
        mastership: Option<Mastership>,
    ) -> Self {
        let mastership = mastership.map(|mastership| {
            let replaced = mastership.clone().replaced(address.clone()).boxed();
            (mastership, replaced)
        });
        let incoming = Splitter::new(max_reply_bytes);
        Self {
            socket,
            address,
            incoming,
            outgoing: Vec::new(),
            written: 0,
            needs_flush: false,
            mastership,
            witness: None,
        }
    }

    /// The server's address.
    #[must_use]
    pub fn server(&self) -> String {
        self.address.to_string()
    }

    /// The buffer to append commands to. `None` while a failover begins, since the old master would
    /// confirm writes that are then thrown away.
    pub fn outgoing(&mut self, now: Instant) -> Option<&mut Vec<u8>> {
        let is_open = self.mastership.as_ref().is_none_or(|(master, _)| master.allows_writes(now));
        is_open.then_some(&mut self.outgoing)
    }

    /// Waits until some bytes have been written or, if it `reads`, have arrived. Dropping the future
    /// loses nothing.
    ///
    /// # Errors
    /// If the connection has ended, or the server is no longer the master.
    pub async fn exchange(&mut self, reads: bool) -> Result<(), Error> {
        poll_fn(|context| self.poll_exchange(context, reads)).await
    }

    pub(super) fn poll_exchange(
        &mut self,
        context: &mut Context<'_>,
        reads: bool,
    ) -> Poll<Result<(), Error>> {
        if let Some((_, replaced)) = &mut self.mastership
            && replaced.poll_unpin(context).is_ready()
        {
            self.mastership = None;
            let message = format_args!("{} was replaced as the master", self.address);
            return Poll::Ready(Err(Error::new(Cause::Closed, message)));
        }
        if self.poll_write(context) {
            return Poll::Ready(Ok(()));
        }
        if !reads {
            return Poll::Pending;
        }
        make_room(self.incoming.buffer());
        pin!(self.socket.read_buf(self.incoming.buffer())).poll(context).map(|read| match read {
            Ok(0) => Err(Error::new(Cause::Closed, "the server closed the connection")),
            read => read.map(drop).map_err(|error| broken(&error)),
        })
    }

    /// Takes these bytes to send, without a copy if it can.
    pub(super) fn send(&mut self, wire: &mut Vec<u8>) {
        match self.outgoing.is_empty() {
            true => std::mem::swap(&mut self.outgoing, wire),
            false => self.outgoing.append(wire),
        }
    }

    /// Returns whether any bytes left. Errors are left to the reader, who may get the server's reason.
    fn poll_write(&mut self, context: &mut Context<'_>) -> bool {
        let (rest, mut has_written) = (&self.outgoing[self.written..], false);
        if !rest.is_empty()
            && let Poll::Ready(result) = Pin::new(&mut self.socket).poll_write(context, rest)
        {
            self.written += result.ok().filter(|&bytes| bytes > 0).unwrap_or(rest.len());
            self.needs_flush = true;
            has_written = true;
            if self.written == self.outgoing.len() {
                self.outgoing.clear();
                self.outgoing.shrink_to(16 << 20);
                self.written = 0;
            }
        }
        self.needs_flush =
            self.needs_flush && Pin::new(&mut self.socket).poll_flush(context).is_pending();
        has_written
    }

    /// The next whole frame that has arrived.
    ///
    /// # Errors
    /// If the bytes are not RESP, or the frame is too large.
    pub fn next_frame(&mut self) -> Result<Option<Bytes>, Error> {
        self.incoming.next_frame()
    }

    /// Gives back the memory of empty buffers.
    pub fn shrink(&mut self) {
        self.outgoing.shrink_to_fit();
        if self.incoming.buffer().is_empty() {
            *self.incoming.buffer() = BytesMut::new();
        }
    }

    /// Once all is sent, tells the server that nothing more comes, which ends a blocking command. A reply
    /// that is already on its way can still be read.
    pub fn hang_up(&mut self) {
        if self.outgoing.is_empty() {
            _ = self.socket.shutdown().now_or_never();
        }
    }

    /// Passes bytes both ways unread, starting with `first`, until a side closes or the server is replaced.
    pub async fn relay(mut self, first: &[u8], client: &mut (impl AsyncRead + AsyncWrite + Unpin)) {
        let replaced = self.mastership.take().map(|(_, replaced)| replaced);
        let copy = async {
            client.write_all(self.incoming.buffer()).await?;
            let (from_client, mut to_client) = tokio::io::split(client);
            let mut client = tokio::io::join(first.chain(from_client), &mut to_client);
            tokio::io::copy_bidirectional(&mut client, &mut self.socket).await
        };
        tokio::select! {
            _ = copy => {}
            Some(()) = futures_util::future::OptionFuture::from(replaced) => {}
        }
    }

    pub(super) async fn ask(
        &mut self,
        request: &Request,
        timeout: Duration,
    ) -> Result<Vec<Bytes>, Error> {
        self.outgoing.extend_from_slice(&request.wire);
        let replies = async {
            let mut replies = Vec::new();
            while replies.len() < request.commands {
                match self.next_frame()? {
                    Some(frame) if frame.starts_with(b">") => {}
                    Some(frame) => replies.push(frame),
                    None => self.exchange(true).await?,
                }
            }
            Ok(replies)
        };
        tokio::time::timeout(timeout, replies).await.unwrap_or_else(|_| {
            let message = format_args!("{} did not answer within {timeout:?}", self.address);
            Err(Error::new(Cause::Timeout, message))
        })
    }
}

/// Makes room for a read: little on a quiet connection, and more in the middle of a stream.
pub fn make_room(buffer: &mut BytesMut) {
    if buffer.capacity() - buffer.len() < 2 << 10 {
        // Growing copies what is there, so the room grows with it.
        buffer.reserve(if buffer.is_empty() { 8 << 10 } else { (buffer.len() / 2).max(64 << 10) });
    }
}
