//! The health checks, and the metrics to alert on.

use std::io::{Read, Write};
use std::net::TcpStream;

use testkit::{Sentinels, Server, wait_until};

use super::start;
use super::support::Proxy;

pub(super) fn metrics_address(proxy: &Proxy) -> String {
    let log = proxy.desk.read("stderr");
    log.lines().find_map(|line| line.strip_prefix("metrics on ")).unwrap().to_owned()
}

/// The status and the body.
pub(super) fn get(address: &str, path: &str) -> String {
    let (mut socket, mut response) = (TcpStream::connect(address).unwrap(), String::new());
    socket.write_all(format!("GET {path} HTTP/1.1\r\n\r\n").as_bytes()).unwrap();
    socket.read_to_string(&mut response).unwrap();
    format!("{} {}", &response[9..12], response.split_once("\r\n\r\n").unwrap().1.trim_end())
}

fn wait_for_readiness(proxy: &Proxy, expected: &str) {
    wait_until(expected, || get(&metrics_address(proxy), "/readyz") == expected);
}

fn master_line(server: &Server, is_up: u8) -> String {
    format!("verdis_proxy_master_up{{address=\"127.0.0.1:{}\"}} {is_up}\n", server.port())
}

#[test]
fn it_is_ready_while_the_server_answers_and_until_it_drains() {
    let (mut server, proxy) = start();
    let address = metrics_address(&proxy);
    wait_for_readiness(&proxy, "200 ok");
    assert!(proxy.desk.metrics().contains(&master_line(&server, 1)));
    assert_eq!((proxy.metric("server_up"), get(&address, "/other").as_str()), (1, "404 "));

    server.kill();
    wait_for_readiness(&proxy, "503 the server is unreachable");
    assert!(proxy.desk.metrics().contains(&master_line(&server, 0)));
    assert_eq!((proxy.metric("server_up"), get(&address, "/healthz").as_str()), (0, "200 ok"));
    server.restart();
    wait_for_readiness(&proxy, "200 ok");
    assert!(proxy.desk.read("stderr").contains("reachable again"));

    let mut client = proxy.connect();
    client.ask("WATCH k");
    proxy.running.signal("TERM");
    wait_for_readiness(&proxy, "503 draining");
    assert_eq!(get(&address, "/healthz"), "200 ok");
    drop(client);
    assert_eq!(proxy.running.wait(), Some(0));
}

#[test]
fn a_server_that_wants_a_login_is_reachable_and_a_frozen_one_is_not() {
    let server = Server::with(&["requirepass secret"]);
    let proxy = Proxy::start(&server.url(), "");
    wait_for_readiness(&proxy, "200 ok");
    server.signal("STOP");
    wait_for_readiness(&proxy, "503 the server is unreachable");
    server.signal("CONT");
    wait_for_readiness(&proxy, "200 ok");
}

#[test]
fn the_metrics_name_the_master_that_sentinel_has_chosen() {
    let mut setup = Sentinels::with(&[], &[]);
    let flags = setup.sentinels.iter().map(|one| format!("--sentinel {} ", one.url()));
    let proxy = Proxy::start("", &format!("{} --master main", flags.collect::<String>()));
    let shows = |server: &Server| proxy.desk.metrics().contains(&master_line(server, 1));
    wait_until("it names the master", || shows(&setup.master));
    setup.master.kill();
    wait_until("it names the new master", || shows(&setup.replica));
    assert_eq!(proxy.desk.metrics().matches("verdis_proxy_master_up{").count(), 1);
}

#[test]
fn errors_are_counted_under_a_fixed_set_of_codes() {
    let (_server, proxy) = start();
    let series = || proxy.desk.metrics().matches("verdis_proxy_errors_total{").count();
    let (before, mut client) = (series(), proxy.connect());
    client.ask("SET k '-ERR a value'; GET k; LPUSH k x; NOSUCH; INCR k; SUBSCRIBE");
    for code in ["MINE", "a{b}", "\"quoted"] {
        client.ask(&format!("EVAL 'return {{err = ARGV[1]}}' 0 '{code} text'"));
    }
    let count = |code| proxy.metric(&format!("errors_total{{code=\"{code}\"}}"));
    assert_eq!(["WRONGTYPE", "ERR", "other", "UNKNOWN"].map(count), [1, 3, 3, 0]);
    assert_eq!(series(), before);
}

#[test]
fn a_pop_that_takes_nothing_counts_as_no_write() {
    let (server, proxy) = start();
    server.run("ACL SETUSER bare on >secret ~* +@all -@scripting");
    let [mut guarded, mut bare] = [(); 2].map(|()| proxy.connect());
    assert_eq!(bare.ask("AUTH bare secret; BLPOP q 0.01"), "+OK; *-1");
    assert_eq!(guarded.ask("BLPOP q 0.01"), "*-1");
    guarded.send("BLPOP q 0");
    bare.send("BLPOP q 0");
    wait_until("a pop blocks", || server.info("blocked_clients") != "0");
    server.run("CLIENT KILL TYPE normal");
    drop((guarded, bare));
    wait_until("they have gone", || proxy.metric("clients") == 0);
    let names = ["unknown_writes_total", "unguarded_writes_total", "lost_writes_total"];
    assert_eq!(names.map(|name| proxy.metric(name)), [0; 3]);
}
