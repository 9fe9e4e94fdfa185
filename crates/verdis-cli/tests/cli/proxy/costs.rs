//! What clients of the proxy cost the server in keys and bytes.

use testkit::{Server, wait_until};
use verdis::drill::Fault;

use super::support::{PATIENT, Proxy};
use crate::support::Rig;

fn bytes_in(server: &Server) -> u64 {
    server.info("total_net_input_bytes").parse().unwrap()
}

fn session_keys(server: &Server) -> Vec<String> {
    server.query("KEYS verdis:session:*")
}

#[test]
fn connections_that_follow_each_other_use_the_same_keys() {
    let (server, proxy) = super::start();
    let visit = |count| {
        let mut client = proxy.connect();
        assert_eq!(client.ask("INCR n; QUIT"), format!(":{count}; +OK"));
        assert_eq!(client.next(), "closed");
    };
    visit(1);
    let before = bytes_in(&server);
    (2..=101).for_each(visit);
    assert!(bytes_in(&server) - before < 100 * 700);
    assert_eq!(session_keys(&server).len(), 1);
}

#[test]
fn a_borrowed_key_that_is_gone_is_replaced_before_a_write_can_be_in_doubt() {
    let rig = Rig::start();
    let proxy = Proxy::start(&rig.drill.url(), PATIENT);
    let mut clients = [(); 4].map(|()| proxy.connect());
    clients.iter_mut().for_each(|client| drop(client.ask("INCR n")));
    drop(clients);
    wait_until("they have left", || proxy.metric("clients") == 0);
    rig.server.run("FLUSHALL");
    rig.drill.inject(Fault::lose_reply("INCR"));
    assert_eq!(proxy.connect().ask("INCR n"), ":1");
    rig.settle(1);
    assert_eq!((rig.server.number("n"), proxy.metric("saved_writes_total")), (1, 1));
}

#[test]
fn a_long_script_is_not_sent_with_each_call() {
    let (server, proxy) = super::start();
    let source = format!("--{}\nreturn redis.call('INCR', KEYS[1])", "x".repeat(30_000));
    let (mut client, eval) = (proxy.connect(), format!("EVAL \"{source}\" 1 n"));
    assert_eq!(client.ask(&format!("{eval}; {eval}")), ":1; :2");
    assert_eq!(client.ask(&eval), ":3");
    let before = bytes_in(&server);
    (4..=13).for_each(|count| assert_eq!(client.ask(&eval), format!(":{count}")));
    assert!(bytes_in(&server) - before < 10 * 400);
    server.run("SCRIPT FLUSH");
    assert_eq!(client.ask(&eval), ":14");
}

#[test]
fn a_large_set_passes_no_script_and_still_applies_once() {
    let rig = Rig::start();
    let proxy = Proxy::start(&rig.drill.url(), PATIENT);
    let (mut client, set) = (proxy.connect(), format!("SET k {} EX 100", "v".repeat(100_000)));
    assert_eq!(client.ask(&set), "+OK");
    let scripts = rig.server.calls("evalsha");
    assert_eq!(
        [client.ask(&set), client.ask("STRLEN k"), client.ask(&set)],
        ["+OK", ":100000", "+OK"]
    );
    assert_eq!(rig.server.calls("evalsha"), scripts);
    for fault in [Fault::lose_reply, Fault::cut_before, Fault::hold] {
        rig.drill.inject(fault("SET"));
        assert_eq!([client.ask(&set), client.ask("APPEND k !")], ["+OK", ":100001"]);
    }
    // The copy that was held back must not undo the APPEND.
    rig.drill.release();
    rig.settle(3);
    assert_eq!((rig.server.calls("set"), rig.server.query("STRLEN k")), (6, 100_001));
}

#[test]
fn a_large_set_goes_in_the_script_where_multi_is_denied() {
    let (server, proxy) = super::start();
    server.run("ACL SETUSER default -multi");
    let (mut client, set) = (proxy.connect(), format!("SET k {}", "v".repeat(100_000)));
    assert_eq!([client.ask(&set), client.ask(&set), client.ask("INCR n")], ["+OK", "+OK", ":1"]);
    assert_eq!((server.calls("set"), proxy.metric("unguarded_writes_total")), (2, 0));
}

#[test]
fn a_late_large_set_cannot_follow_a_flush_unseen() {
    let rig = Rig::start();
    let proxy = Proxy::start(&rig.drill.url(), PATIENT);
    let (mut client, set) = (proxy.connect(), format!("SET k {}", "v".repeat(100_000)));
    assert_eq!(client.ask(&set), "+OK");
    rig.server.run("FLUSHALL");
    // The flush breaks the first copy's WATCH, and the second is held back.
    rig.drill.inject(Fault::hold("SET").after(1));
    assert_eq!([client.ask(&set), client.ask("SET k new")], ["+OK", "+OK"]);
    rig.drill.release();
    rig.settle(1);
    assert_eq!(rig.server.query::<String>("GET k"), "new");
}

#[test]
fn the_sessions_watch_breaks_no_block_where_unwatch_is_denied() {
    let (server, proxy) = super::start();
    server.run("ACL SETUSER default -unwatch");
    let mut client = proxy.connect();
    assert_eq!(client.ask(&format!("SET k {}", "v".repeat(100_000))), "+OK");
    assert_eq!(client.codes("INCR n; WATCH n; MULTI; INCR n; EXEC"), ":1 +OK +OK +QUEUED *1");
}
