//! `--reuse-port`.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering};

use testkit::{Server, free_port, wait_until};

use super::health::get;
use super::support::{PATIENT, Proxy, Wire};
use crate::support::Desk;

fn start(server: &Server, places: &str) -> Proxy {
    let desk = Desk::new(server.url());
    let mut running = desk.spawn(&format!("proxy --reuse-port {PATIENT} {places}"));
    wait_until("it listens", || {
        assert!(!running.has_ended(), "{}", desk.read("stderr"));
        desk.read("stderr").contains("listening on")
    });
    Proxy { running, desk, address: String::new() }
}

fn stop(proxy: Proxy) {
    proxy.running.signal("TERM");
    assert_eq!(proxy.running.wait(), Some(0), "{}", proxy.desk.read("stderr"));
}

/// Ends the callers also if the test fails.
struct Finish<'a>(&'a AtomicBool);

impl Drop for Finish<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

/// Each caller makes a connection per write, and never tries again.
fn under_load<S: Read + Write>(
    server: &Server,
    connect: impl Fn() -> S + Sync,
    act: impl FnOnce(),
) {
    let is_over = AtomicBool::new(false);
    let call = || {
        let mut confirmed = 0;
        while !is_over.load(Ordering::Relaxed) {
            let (mut socket, mut reply) = (connect(), String::new());
            socket.write_all(b"INCR n\r\n").unwrap();
            BufReader::new(socket).read_line(&mut reply).unwrap();
            assert!(reply.starts_with(':'), "{reply:?}");
            confirmed += 1;
        }
        confirmed
    };
    let confirmed: i64 = std::thread::scope(|scope| {
        let (callers, finish) = ([(); 4].map(|()| scope.spawn(call)), Finish(&is_over));
        wait_until("they write", || server.number("n") > 10);
        act();
        let before = server.number("n");
        wait_until("they go on", || server.number("n") > before + 10);
        drop(finish);
        callers.into_iter().map(|caller| caller.join().unwrap()).sum()
    });
    assert_eq!(server.number("n"), confirmed);
}

#[test]
#[cfg(target_os = "linux")]
fn a_new_proxy_takes_over_a_port_and_no_call_or_health_check_fails() {
    let server = Server::start();
    let [listen, metrics] = [(); 2].map(|()| format!("127.0.0.1:{}", free_port()));
    let places = format!("--listen {listen} --metrics {metrics}");
    let mut current = start(&server, &places);
    current.desk.run(&format!("proxy --listen {listen}"), 2).says("cannot listen");
    let connect = || {
        assert_eq!(get(&metrics, "/healthz"), "200 ok");
        TcpStream::connect(&listen).unwrap()
    };
    under_load(&server, connect, || {
        for _ in 0..2 {
            stop(std::mem::replace(&mut current, start(&server, &places)));
            // An upgrade that is called off.
            stop(start(&server, &places));
        }
    });
}

#[test]
fn connections_in_the_old_proxys_queue_are_served() {
    let server = Server::start();
    let listen = format!("127.0.0.1:{}", free_port());
    let old = start(&server, &format!("--listen {listen}"));
    old.running.signal("STOP");
    let mut clients: Vec<_> = (0..20).map(|_| Wire::to(&listen)).collect();
    clients.iter_mut().for_each(|client| client.send("INCR n"));
    let _new = start(&server, &format!("--listen {listen}"));
    old.running.signal("TERM");
    old.running.signal("CONT");
    clients.iter_mut().for_each(|client| assert!(client.next().starts_with(':')));
    assert_eq!((old.running.wait(), Wire::to(&listen).ask("INCR n").as_str()), (Some(0), ":21"));
}

#[test]
fn a_new_proxy_takes_over_a_unix_socket_but_no_other_file() {
    let server = Server::start();
    let path = server.folder().join("proxy.sock");
    let places = format!("--listen {path:?}");
    let mut current = start(&server, &places);
    under_load(
        &server,
        || UnixStream::connect(&path).unwrap(),
        || {
            for _ in 0..2 {
                stop(std::mem::replace(&mut current, start(&server, &places)));
            }
        },
    );
    let desk = &current.desk;
    desk.run(&format!("proxy --reuse-port {places} -s {path:?}"), 2).says("the proxy's own");
    desk.write("data.sock", "kept");
    desk.run("proxy --reuse-port --listen data.sock", 2).says("cannot listen");
    assert_eq!(
        (desk.read("data.sock").as_str(), UnixStream::connect(&path).is_ok()),
        ("kept", true)
    );
}
