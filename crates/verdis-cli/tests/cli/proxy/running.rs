//! Credentials, limits, refusals and the drain.

use std::io::{Read, Write};

use testkit::{Certificates, Server, wait_until};

use super::start;
use super::support::{PATIENT, Proxy};
use crate::support::Desk;

#[test]
fn clients_bring_their_credentials_and_the_proxys_are_lent_only_here() {
    let server = Server::with(&["requirepass secret"]);
    let proxy = Proxy::start(&server.url(), PATIENT);
    assert_eq!(
        proxy.connect().codes("INCR n; AUTH wrong; AUTH secret; INCR n"),
        "-NOAUTH -WRONGPASS +OK :1"
    );
    assert_eq!(
        proxy.connect().codes("GET n; INCR n; SUBSCRIBE a; AUTH secret; INCR n"),
        "-NOAUTH -NOAUTH -NOAUTH +OK :2"
    );

    let lender = Proxy::start(&server.url(), &format!("{PATIENT} -a secret"));
    assert_eq!(lender.connect().ask("INCR n; SELECT 2; INCR n"), ":3; +OK; :1");
    lender.desk.run("proxy --listen 0 -a wrong", 2).says("login");
    lender.desk.run("proxy --listen 0.0.0.0:0 -a secret", 2).says("--lend-credentials");
}

#[test]
fn denied_scripts_fail_a_write_with_the_remedy_unless_at_most_once_is_chosen() {
    let server = Server::with(&["user app on >pw ~* +@all -@scripting"]);
    let strict = Proxy::start(&server.url(), PATIENT);
    assert!(strict.connect().ask("AUTH app pw; INCR n").contains("+eval"));
    let lenient = Proxy::start(&server.url(), &format!("{PATIENT} --allow-at-most-once"));
    assert_eq!(lenient.connect().ask("AUTH app pw; INCR n"), "+OK; :1");
}

#[test]
fn it_listens_on_a_unix_socket_and_speaks_tls_to_the_server() {
    let certificates = Certificates::generate();
    let server = Server::with(&[&certificates.server_config()]);
    let [ca, cert, key] = ["ca", "cert", "key"].map(|name| certificates.path(name));
    let path = server.folder().join("proxy.sock");
    let flags =
        format!("{PATIENT} --listen {path:?} --cacert {ca:?} --cert {cert:?} --key {key:?}");
    // The first is killed, and leaves its socket's file to the second.
    drop(Proxy::start(&server.tls_url(), &flags));
    let proxy = Proxy::start(&server.tls_url(), &flags);
    proxy.desk.run(&format!("proxy {flags}"), 2).says("cannot listen");
    let (mut socket, mut replies) =
        (std::os::unix::net::UnixStream::connect(&path).unwrap(), String::new());
    let request = verdis::internal::command(&["APPEND", "k", &"v".repeat(3_000_000)]);
    socket.write_all(&[&request[..], b"QUIT\r\n"].concat()).unwrap();
    socket.read_to_string(&mut replies).unwrap();
    assert_eq!(replies, ":3000000\r\n+OK\r\n");
    proxy.running.signal("TERM");
    assert_eq!((proxy.running.wait(), path.exists()), (Some(0), false));
}

#[test]
fn a_database_of_its_own_is_refused() {
    let server = Server::start();
    Desk::new(server.url()).run("proxy --listen 0 -n 3", 2).says("end their URL in /3");
}

#[test]
fn it_starts_before_its_server_but_not_as_its_own() {
    let mut server = Server::start();
    server.kill();
    let proxy = Proxy::start(&server.url(), PATIENT);
    proxy.desk.run(&format!("proxy --listen {}", server.port()), 2).says("the proxy's own");
    let mut client = proxy.connect();
    client.send("INCR n");
    server.restart();
    assert_eq!(client.next(), ":1");
}

#[test]
fn clients_requests_and_blocks_have_limits() {
    let server = Server::start();
    let proxy =
        Proxy::start(&server.url(), &format!("{PATIENT} --max-clients 2 --max-request 1KiB"));
    let [mut large, mut block] = [(); 2].map(|()| proxy.connect());
    assert_eq!(proxy.connect().rest(), ["-ERR max number of clients reached"]);
    let too_large = "-ERR Protocol error: the request is over the proxy's size limit";
    large.socket.write_all(b"INCR n\r\n*1\r\n$2000\r\n").unwrap();
    assert_eq!(large.rest(), [":1", too_large]);
    block.send(&format!("MULTI; {} EXEC", "INCR n;".repeat(100)));
    assert_eq!(block.rest().last().unwrap(), too_large);
    assert_eq!((server.number("n"), proxy.metric("rejected_clients_total")), (1, 1));
}

#[test]
fn sigterm_lets_every_write_end_and_closes_between_pipelines() {
    let (server, proxy) = start();
    let [mut idle, mut worker, mut watcher, mut busy] = [(); 4].map(|()| proxy.connect());
    assert_eq!([idle.ask("PING"), watcher.ask("WATCH k")], ["+PONG", "+OK"]);
    worker.send("BLPOP jobs 0");
    wait_until("it blocks", || server.info("blocked_clients") == "1");
    let busy = std::thread::spawn(move || {
        let mut answered = 0;
        loop {
            match busy.codes("INCR n; INCR n") {
                replies if replies == "closed closed" => return answered,
                replies => assert_eq!(replies, format!(":{} :{}", answered + 1, answered + 2)),
            }
            answered += 2;
        }
    });
    wait_until("it is busy", || server.number("n") > 10);
    proxy.running.signal("TERM");
    assert_eq!([idle.next(), worker.next()], ["closed"; 2]);
    assert_eq!(watcher.ask("MULTI; INCR k; EXEC"), "+OK; +QUEUED; *1 :1");
    assert_eq!(busy.join().unwrap(), server.number("n"));
    assert_eq!(proxy.running.wait(), Some(0));
}
