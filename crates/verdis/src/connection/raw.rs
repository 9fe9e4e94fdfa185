//! A socket that is read frame by frame, for the handshake, MONITOR and the drill.

use std::io;

use bytes::{Bytes, BytesMut};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::socket::{Socket, closed, dial};
use super::{Address, Request, Settings};
use crate::resp::Scanner;
use crate::verdict::{Cause, Error};

/// A socket that does not keep track of which replies are due.
pub(crate) struct RawConnection {
    pub(crate) socket: Socket,
    pub(super) buffer: BytesMut,
    scanner: Scanner,
}

impl RawConnection {
    /// A socket on which nothing has been said.
    pub(crate) async fn dial(settings: &Settings, address: &Address) -> Result<Self, Error> {
        let socket = in_time(settings, address, dial(settings, address)).await?;
        Ok(Self {
            socket,
            buffer: BytesMut::new(),
            scanner: Scanner::new(settings.max_reply_bytes),
        })
    }

    pub(crate) fn allow_long_lines(&mut self) {
        self.scanner.allow_long_lines();
    }

    pub(crate) async fn send(&mut self, request: &Request) -> Result<(), Error> {
        self.socket.write_all(&request.wire).await.map_err(|error| broken(&error))?;
        self.socket.flush().await.map_err(|error| broken(&error))
    }

    /// The next frame. Dropping the future loses nothing.
    pub(crate) async fn frame(&mut self) -> Result<Bytes, Error> {
        loop {
            let found = self.scanner.scan(&self.buffer).map_err(|why| {
                Error::new(Cause::Protocol, format_args!("{why}; is this a Redis or Valkey port?"))
            })?;
            if let Some(frame) = found {
                return Ok(self.buffer.split_to(frame.len).freeze());
            }
            self.buffer.reserve(16 << 10);
            if self.socket.read_buf(&mut self.buffer).await.map_err(|error| broken(&error))? == 0 {
                return Err(Error::new(Cause::Closed, "the server closed the connection"));
            }
        }
    }
}

pub(crate) async fn in_time<T>(
    settings: &Settings,
    address: &Address,
    step: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    tokio::time::timeout(settings.timeout, step).await.unwrap_or_else(|_| {
        Err(Error::new(
            Cause::Timeout,
            format_args!("{address} did not answer within {:?}", settings.timeout),
        ))
    })
}

/// TLS 1.3 reports a rejected client certificate at the first read, as invalid data.
pub(crate) fn broken(error: &io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::InvalidData => Error::new(
            Cause::Credentials,
            format_args!(
                "TLS failed: {error}; if the server asks for a client certificate, give it with --cert and --key or `client_certificate`"
            ),
        ),
        _ => closed(error),
    }
}
