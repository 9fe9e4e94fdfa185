//! Hands a listening address to a newer proxy without losing a connection.
//!
//! Closing a listener resets the connections that wait in its queue. So new connections are first led to
//! the newer proxy, and then the queue is emptied.

use std::io;
use std::net::SocketAddr;
use std::os::unix::fs::FileTypeExt;
use std::path::Path;
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};
use tokio::time::{sleep, timeout};

use crate::listener::{BACKLOG, Socket};

/// How long a handshake that has begun gets to reach the queue.
const HANDSHAKE: Duration = Duration::from_millis(100);

/// Listens at `path` in place of another proxy. A rename leaves no moment without a listener.
pub(crate) fn replace_socket(path: &Path) -> io::Result<UnixListener> {
    let is_socket =
        |path: &Path| path.symlink_metadata().is_ok_and(|file| file.file_type().is_socket());
    if !is_socket(path) {
        return UnixListener::bind(path);
    }
    let spare = path.with_file_name(format!(".{}.sock", std::process::id()));
    if is_socket(&spare) {
        std::fs::remove_file(&spare)?;
    }
    let listener = UnixListener::bind(&spare)?;
    std::fs::rename(&spare, path).inspect_err(|_| _ = std::fs::remove_file(&spare))?;
    Ok(listener)
}

/// Closes the listener, and returns the connections that were waiting.
pub(crate) async fn close_unix(listener: UnixListener) -> Vec<Socket> {
    sleep(HANDSHAKE).await;
    let Ok(listener) = listener.into_std() else { return Vec::new() };
    let adopt = |socket: std::os::unix::net::UnixStream| {
        socket.set_nonblocking(true)?;
        UnixStream::from_std(socket).map(|socket| Box::new(socket) as Socket)
    };
    listener.incoming().take(BACKLOG as usize).map_while(Result::ok).flat_map(adopt).collect()
}

/// Closes the listener, and returns the connections that were waiting.
pub(crate) async fn close_tcp(listener: TcpListener, address: SocketAddr) -> Vec<Socket> {
    let Ok(listener) = listener.into_std() else { return Vec::new() };
    let mut waiting = Vec::new();
    // Of two listeners, the newer has place 1. The system does not tell which one this is, but a
    // connection of its own shows it. The newer one is stopped when an upgrade is called off.
    for place in [1, 0] {
        if let Err(error) = lead_connections_to(place, &listener) {
            tracing::warn!("connections that arrive as {address} closes may be reset: {error}");
        }
        let trial = timeout(HANDSHAKE, TcpStream::connect(address)).await;
        let trial = trial.ok().and_then(|trial| trial.ok()?.local_addr().ok());
        sleep(HANDSHAKE).await;
        let mut came_here = false;
        for (socket, peer) in (0..BACKLOG).map_while(|_| listener.accept().ok()) {
            match Some(peer) == trial {
                true => came_here = true,
                false => waiting.push(socket),
            }
        }
        if !came_here {
            break;
        }
    }
    drop(listener);
    let adopt = |socket: std::net::TcpStream| {
        socket.set_nonblocking(true)?;
        socket.set_nodelay(true)?;
        TcpStream::from_std(socket).map(|socket| Box::new(socket) as Socket)
    };
    waiting.into_iter().flat_map(adopt).collect()
}

/// Among the listeners that share the port, the one at `place` gets every new connection, if there is one.
#[cfg(target_os = "linux")]
fn lead_connections_to(place: u32, listener: &std::net::TcpListener) -> io::Result<()> {
    use nix::libc::{BPF_K, BPF_RET, sock_filter, sock_fprog};
    use nix::sys::socket::{setsockopt, sockopt::AttachReusePortCbpf};

    let mut answer = sock_filter { code: (BPF_RET | BPF_K) as u16, jt: 0, jf: 0, k: place };
    let program = sock_fprog { len: 1, filter: &raw mut answer };
    Ok(setsockopt(listener, AttachReusePortCbpf, &program)?)
}

#[cfg(not(target_os = "linux"))]
fn lead_connections_to(_: u32, _: &std::net::TcpListener) -> io::Result<()> {
    Err(io::Error::other("only Linux can lead them to the other proxy"))
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use futures_util::FutureExt;

    use crate::{ListenAddress, Listener};

    /// The race that this prevents is too short for a test of whole proxies to hit.
    #[tokio::test]
    async fn no_new_connection_comes_to_a_listener_that_is_closing() {
        let any_port = ListenAddress::Tcp(([127, 0, 0, 1], 0).into());
        let old = Listener::bind(&any_port, true).await.unwrap();
        let new = Listener::bind(&old.place, true).await.unwrap();
        let mut closing = old.close().boxed();
        assert!((&mut closing).now_or_never().is_none());
        let connect = |_| std::net::TcpStream::connect(new.place.to_string()).unwrap();
        let _clients: Vec<_> = (0..40).map(connect).collect();
        assert_eq!(closing.await.len(), 0);
    }
}
