//! A TCP port or a Unix socket that clients connect to.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::{fmt, io};

use futures_util::future::BoxFuture;
use tokio::io::{AsyncRead, AsyncWrite, Interest, Ready};
use tokio::net::{TcpListener, TcpSocket, TcpStream};

/// A pool that opens all its connections at once must not overflow the queue.
const BACKLOG: u32 = 4096;

#[derive(Clone, Debug)]
pub enum ListenAddress {
    Tcp(SocketAddr),
    Socket(PathBuf),
}

impl ListenAddress {
    /// Whether only this machine can reach it.
    pub fn is_local(&self) -> bool {
        match self {
            Self::Tcp(address) => address.ip().to_canonical().is_loopback(),
            Self::Socket(_) => true,
        }
    }

    /// Whether a connection to `server`, a `host:port` or a path, would plainly arrive here.
    pub(crate) fn is(&self, server: &str) -> bool {
        match (self, server.replace("localhost:", "127.0.0.1:").parse::<SocketAddr>()) {
            (Self::Tcp(own), Ok(server)) => {
                let is_covered = own.ip().is_unspecified() && server.ip().is_loopback();
                *own == server || (is_covered && own.port() == server.port())
            }
            (Self::Socket(path), _) => {
                same_file::is_same_file(path, server).unwrap_or(path == server)
            }
            _ => false,
        }
    }
}

impl fmt::Display for ListenAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(address) => address.fmt(f),
            Self::Socket(path) => path.display().fmt(f),
        }
    }
}

pub(crate) type Socket = Box<dyn Stream>;

pub(crate) trait Stream: AsyncRead + AsyncWrite + Unpin + Send + Sync {
    /// The client's host, which is the same for all clients of a Unix socket.
    fn host(&self) -> String;

    /// Ends when the client's system resets the connection.
    fn reset(&self) -> BoxFuture<'_, io::Result<Ready>>;
}

impl Stream for TcpStream {
    fn host(&self) -> String {
        self.peer_addr().map(|peer| peer.ip().to_canonical().to_string()).unwrap_or_default()
    }

    fn reset(&self) -> BoxFuture<'_, io::Result<Ready>> {
        Box::pin(self.ready(Interest::ERROR))
    }
}

#[cfg(unix)]
impl Stream for tokio::net::UnixStream {
    fn host(&self) -> String {
        String::new()
    }

    fn reset(&self) -> BoxFuture<'_, io::Result<Ready>> {
        Box::pin(self.ready(Interest::ERROR))
    }
}

pub(crate) struct Listener {
    /// With the port that the system chose.
    pub(crate) place: ListenAddress,
    kind: BoundSocket,
}

enum BoundSocket {
    Tcp(TcpListener),
    #[cfg(unix)]
    Unix(tokio::net::UnixListener),
}

impl Listener {
    pub(crate) async fn bind(place: &ListenAddress) -> io::Result<Self> {
        match place {
            ListenAddress::Tcp(address) => {
                let socket =
                    if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
                socket.set_reuseaddr(cfg!(unix))?;
                socket.set_keepalive(true)?;
                socket.bind(*address)?;
                let listener = socket.listen(BACKLOG)?;
                Ok(Self {
                    place: ListenAddress::Tcp(listener.local_addr()?),
                    kind: BoundSocket::Tcp(listener),
                })
            }
            #[cfg(unix)]
            ListenAddress::Socket(path) => {
                use std::os::unix::fs::FileTypeExt;
                // A proxy that was killed leaves its socket's file behind.
                let is_refused =
                    |error: io::Error| error.kind() == io::ErrorKind::ConnectionRefused;
                if path.symlink_metadata().is_ok_and(|file| file.file_type().is_socket())
                    && tokio::net::UnixStream::connect(path).await.is_err_and(is_refused)
                {
                    std::fs::remove_file(path)?;
                }
                Ok(Self {
                    place: place.clone(),
                    kind: BoundSocket::Unix(tokio::net::UnixListener::bind(path)?),
                })
            }
            #[cfg(not(unix))]
            ListenAddress::Socket(_) => Err(io::Error::other("this platform has no Unix sockets")),
        }
    }

    pub(crate) async fn accept(&self) -> io::Result<Socket> {
        match &self.kind {
            BoundSocket::Tcp(listener) => {
                let (socket, _) = listener.accept().await?;
                socket.set_nodelay(true)?;
                Ok(Box::new(socket))
            }
            #[cfg(unix)]
            BoundSocket::Unix(listener) => Ok(Box::new(listener.accept().await?.0)),
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if let ListenAddress::Socket(path) = &self.place {
            _ = std::fs::remove_file(path);
        }
    }
}
