//! Bare sockets: the limit that no client can pass, and a link with latency.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

pub fn connect(port: u16) -> TcpStream {
    let socket = TcpStream::connect(("127.0.0.1", port)).unwrap();
    socket.set_nodelay(true).unwrap();
    socket
}

/// Sends prebuilt bytes, and only counts the replies, which must be of one line each.
pub fn exchange(mut socket: &TcpStream, bytes: &[u8], mut replies: usize) {
    socket.write_all(bytes).unwrap();
    let mut buffer = [0; 1 << 16];
    while replies > 0 {
        let len = socket.read(&mut buffer).unwrap();
        assert!(len > 0, "the server closed the connection");
        replies -= memchr::memchr_iter(b'\n', &buffer[..len]).count();
    }
}

/// Relays to `port`, and holds each request back for a millisecond. Returns its URL.
pub fn slow_link(port: u16) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("redis://{}", listener.local_addr().unwrap());
    thread::spawn(move || {
        for near in listener.incoming().map(Result::unwrap) {
            near.set_nodelay(true).unwrap();
            let far = connect(port);
            relay(near.try_clone().unwrap(), far.try_clone().unwrap(), Duration::from_millis(1));
            relay(far, near, Duration::ZERO);
        }
    });
    url
}

fn relay(mut from: TcpStream, mut to: TcpStream, delay: Duration) {
    let (sender, pieces) = mpsc::channel();
    thread::spawn(move || {
        let mut buffer = vec![0; 1 << 18];
        while let Ok(len @ 1..) = from.read(&mut buffer) {
            _ = sender.send((Instant::now() + delay, buffer[..len].to_vec()));
        }
    });
    thread::spawn(move || {
        for (due, bytes) in pieces {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            _ = to.write_all(&bytes);
        }
        _ = to.shutdown(Shutdown::Both);
    });
}
