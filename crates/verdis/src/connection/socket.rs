//! A TCP, Unix or TLS stream behind one type.

use std::io;
use std::mem::MaybeUninit;
use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;

use super::{Address, Settings};
use crate::verdict::{Cause, Error};

/// A blocking command may wait for ever, so the kernel has to notice a peer that vanished.
const KEEPALIVE: Duration = Duration::from_secs(30);

pub(crate) type Socket = Box<dyn Stream>;

pub(crate) trait Stream: AsyncRead + AsyncWrite + Unpin + Send + Sync {
    fn kernel_socket(&self) -> SockRef<'_>;

    /// Asks the kernel, not the runtime, whether bytes or the end of the stream are waiting.
    fn is_readable(&self) -> bool {
        let peeked = self.kernel_socket().peek(&mut [MaybeUninit::uninit()]);
        !peeked.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
    }
}

impl Stream for TcpStream {
    fn kernel_socket(&self) -> SockRef<'_> {
        self.into()
    }
}

#[cfg(feature = "tls")]
impl Stream for tokio_rustls::client::TlsStream<TcpStream> {
    fn kernel_socket(&self) -> SockRef<'_> {
        self.get_ref().0.into()
    }
}

#[cfg(unix)]
impl Stream for tokio::net::UnixStream {
    fn kernel_socket(&self) -> SockRef<'_> {
        self.into()
    }
}

#[cfg_attr(not(feature = "tls"), expect(unused_variables, reason = "only TLS has settings here"))]
pub(crate) async fn dial(settings: &Settings, address: &Address) -> Result<Socket, Error> {
    let unreachable = |error: std::io::Error| {
        Error::new(Cause::Unreachable, format_args!("cannot connect to {address}: {error}"))
            .after_dialing(&error)
    };
    match address {
        Address::Tcp(host, port) => {
            let stream = TcpStream::connect((host.as_str(), *port)).await.map_err(unreachable)?;
            stream.set_nodelay(true).map_err(unreachable)?;
            let keepalive = TcpKeepalive::new().with_time(KEEPALIVE).with_interval(KEEPALIVE / 3);
            stream.kernel_socket().set_tcp_keepalive(&keepalive).map_err(unreachable)?;
            #[cfg(feature = "tls")]
            if let Some(tls) = &settings.tls {
                return Ok(Box::new(tls.wrap(host, stream).await?));
            }
            Ok(Box::new(stream))
        }
        #[cfg(unix)]
        Address::Unix(path) => {
            Ok(Box::new(tokio::net::UnixStream::connect(path).await.map_err(unreachable)?))
        }
        #[cfg(not(unix))]
        Address::Unix(_) => Err(Error::invalid("this platform has no Unix sockets")),
    }
}

pub(super) fn closed(error: &io::Error) -> Error {
    Error::new(Cause::Closed, format_args!("the connection was closed: {error}"))
}
