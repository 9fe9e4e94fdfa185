//! A TCP port or a Unix socket that clients connect to.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::{fmt, io};

use futures_util::future::BoxFuture;
use tokio::io::{AsyncRead, AsyncWrite, Interest, Ready};
use tokio::net::{TcpListener, TcpSocket, TcpStream};

/// A pool that opens all its connections at once must not overflow the queue.
pub(crate) const BACKLOG: u32 = 4096;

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

pub type Socket = Box<dyn Stream>;

pub trait Stream: AsyncRead + AsyncWrite + Unpin + Send + Sync {
    /// The client's host, which is the same for all clients of a Unix socket.
    fn host(&self) -> String;

    /// The client's address, or its process, for the log.
    fn name(&self) -> String;

    /// Where the client has reached the proxy, if by TCP.
    fn own_address(&self) -> Option<SocketAddr> {
        None
    }

    /// Ends when the client's system resets the connection.
    fn reset(&self) -> BoxFuture<'_, io::Result<Ready>>;
}

impl Stream for TcpStream {
    fn own_address(&self) -> Option<SocketAddr> {
        self.local_addr().ok()
    }

    fn host(&self) -> String {
        self.peer_addr().map(|peer| peer.ip().to_canonical().to_string()).unwrap_or_default()
    }

    fn name(&self) -> String {
        self.peer_addr().map_or_else(|_| "gone".to_owned(), |peer| peer.to_string())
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

    fn name(&self) -> String {
        let process = self.peer_cred().ok().and_then(|peer| peer.pid());
        process.map_or_else(|| "local".to_owned(), |process| format!("pid:{process}"))
    }

    fn reset(&self) -> BoxFuture<'_, io::Result<Ready>> {
        Box::pin(self.ready(Interest::ERROR))
    }
}

pub struct Listener {
    /// With the port that the system chose.
    pub place: ListenAddress,
    pub(crate) reuses_port: bool,
    kind: BoundSocket,
}

enum BoundSocket {
    Tcp(TcpListener),
    #[cfg(unix)]
    Unix {
        listener: tokio::net::UnixListener,
        _file: Option<SocketFile>,
    },
}

impl Listener {
    /// If it `reuses_port`, it takes over from another listener, and another can take over from it.
    pub async fn bind(place: &ListenAddress, reuses_port: bool) -> io::Result<Self> {
        match place {
            ListenAddress::Tcp(address) => {
                let socket =
                    if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
                socket.set_reuseaddr(cfg!(unix))?;
                #[cfg(unix)]
                socket.set_reuseport(reuses_port)?;
                socket.set_keepalive(true)?;
                socket.bind(*address)?;
                let listener = socket.listen(BACKLOG)?;
                Ok(Self {
                    place: ListenAddress::Tcp(listener.local_addr()?),
                    reuses_port,
                    kind: BoundSocket::Tcp(listener),
                })
            }
            // The file stays at the end, since it may be the next proxy's by then.
            #[cfg(unix)]
            ListenAddress::Socket(path) if reuses_port => {
                let listener = crate::handover::replace_socket(path)?;
                let kind = BoundSocket::Unix { listener, _file: None };
                Ok(Self { place: place.clone(), reuses_port, kind })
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
                let listener = tokio::net::UnixListener::bind(path)?;
                let _file = SocketFile::identify(path).map(|id| SocketFile(path.clone(), id));
                Ok(Self {
                    place: place.clone(),
                    reuses_port,
                    kind: BoundSocket::Unix { listener, _file },
                })
            }
            #[cfg(not(unix))]
            ListenAddress::Socket(_) => Err(io::Error::other("this platform has no Unix sockets")),
        }
    }

    pub async fn accept(&self) -> io::Result<Socket> {
        match &self.kind {
            BoundSocket::Tcp(listener) => {
                let (socket, _) = listener.accept().await?;
                socket.set_nodelay(true)?;
                Ok(Box::new(socket))
            }
            #[cfg(unix)]
            BoundSocket::Unix { listener, .. } => Ok(Box::new(listener.accept().await?.0)),
        }
    }

    /// Stops listening. If it reuses its port, it returns the connections that had already arrived.
    pub async fn close(self) -> Vec<Socket> {
        match (self.kind, self.place) {
            #[cfg(unix)]
            (BoundSocket::Tcp(listener), ListenAddress::Tcp(address)) if self.reuses_port => {
                crate::handover::close_tcp(listener, address).await
            }
            #[cfg(unix)]
            (BoundSocket::Unix { listener, .. }, _) if self.reuses_port => {
                crate::handover::close_unix(listener).await
            }
            _ => Vec::new(),
        }
    }
}

/// Removes a socket's file at the end, unless another proxy has put its own there.
#[cfg(unix)]
struct SocketFile(PathBuf, u64);

#[cfg(unix)]
impl SocketFile {
    fn identify(path: &std::path::Path) -> Option<u64> {
        path.symlink_metadata().ok().as_ref().map(std::os::unix::fs::MetadataExt::ino)
    }
}

#[cfg(unix)]
impl Drop for SocketFile {
    fn drop(&mut self) {
        if Self::identify(&self.0) == Some(self.1) {
            _ = std::fs::remove_file(&self.0);
        }
    }
}
