//! Clients whose writes travel in one call stay apart in all that they can see.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::scope;

use testkit::{Endpoint, Server, wait_until};
use verdis::drill::Fault;

use super::support::{PATIENT, Proxy, Wire};
use crate::support::Rig;

/// Runs `work` while clients that have sent these `setups` count up, each in a key of its own. Every reply
/// of theirs must be the next number. Returns how far they came.
fn in_crowd(proxy: &Proxy, setups: &[&str], work: impl FnOnce()) -> Vec<i64> {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Relaxed);
        }
    }
    let is_over = &AtomicBool::new(false);
    scope(|scope| {
        let stop = Stop(is_over);
        let count_up = |(number, setup): (usize, &&str)| {
            let mut client = proxy.connect();
            assert!(!client.ask(setup).starts_with('-'));
            scope.spawn(move || {
                let mut count = 0;
                while !is_over.load(Relaxed) {
                    count += 1;
                    assert_eq!(client.ask(&format!("INCR n{number}")), format!(":{count}"));
                }
                count
            })
        };
        let clients: Vec<_> = setups.iter().enumerate().map(count_up).collect();
        work();
        drop(stop);
        clients.into_iter().map(|client| client.join().unwrap()).collect()
    })
}

fn share_for_a_while(proxy: &Proxy) {
    let before = proxy.metric("shared_writes_total");
    wait_until("writes share calls", || proxy.metric("shared_writes_total") > before + 200);
}

/// Often enough for some to go in a shared call.
fn ask_often(client: &mut Wire, commands: &str, replies: &str) {
    (0..200).for_each(|_| assert_eq!(client.ask(commands), replies));
}

#[test]
fn shared_writes_apply_once_with_their_own_replies_through_every_fault() {
    let rig = Rig::start();
    let proxy = Proxy::start(&rig.drill.url(), "--timeout 500ms");
    let can_share = rig.server.is_at_least(7, 0);
    let counts = in_crowd(&proxy, &["PING"; 8], || {
        for (fired, fault) in
            (1..).zip([Fault::lose_reply, Fault::cut_before, Fault::hold, Fault::stall])
        {
            if can_share {
                share_for_a_while(&proxy);
            }
            rig.drill.inject(fault("INCR"));
            wait_until("the fault has fired", || rig.drill.fired() == fired);
        }
    });
    rig.drill.release();
    rig.settle(4);
    let held: Vec<_> = (0..8).map(|number| rig.server.number(&format!("n{number}"))).collect();
    assert_eq!((held, proxy.metric("unknown_total")), (counts, 0));
    assert_eq!(proxy.metric("shared_writes_total") > 0, can_share);
}

#[test]
fn each_client_keeps_its_login_database_protocol_and_errors() {
    let server = Server::with(&["user small on >pw ~n* ~own ~verdis:* +@all -append"]);
    let proxy = Proxy::start(&server.url(), PATIENT);
    let setups = [
        "PING",
        "PING",
        "SELECT 2",
        "SELECT 2",
        "HELLO 3",
        "HELLO 3",
        "AUTH small pw",
        "AUTH small pw",
    ];
    let counts = in_crowd(&proxy, &setups, || {
        if server.is_at_least(7, 0) {
            share_for_a_while(&proxy);
        }
        let [mut plain, mut resp3, mut small] = [(); 3].map(|()| proxy.connect());
        assert_eq!(plain.ask("SET text a"), "+OK");
        let wrong = "-ERR value is not an integer or out of range";
        ask_often(
            &mut plain,
            "INCR text; SET text a NX; SET text a",
            &format!("{wrong}; $-1; +OK"),
        );
        resp3.ask("HELLO 3");
        ask_often(&mut resp3, "SET text a NX; ZINCRBY z 0 m", "_; ,0");
        small.ask("AUTH small pw");
        for _ in 0..200 {
            assert_eq!(small.codes("SET own 1; APPEND own 1"), "+OK -NOPERM");
        }
        assert_eq!(small.codes("SET text b"), "-NOPERM");
    });
    let mut direct = Wire::to(&server.url());
    for (number, count) in counts.into_iter().enumerate() {
        direct.ask(if setups[number] == "SELECT 2" { "SELECT 2" } else { "SELECT 0" });
        assert_eq!(direct.ask(&format!("INCRBY n{number} 0")), format!(":{count}"));
    }
}

#[test]
fn a_client_without_the_password_cannot_join_those_that_came_before_it() {
    let server = Server::start();
    let proxy = Proxy::start(&server.url(), PATIENT);
    let mut direct = Wire::to(&server.url());
    in_crowd(&proxy, &["PING"; 4], || {
        if server.is_at_least(7, 0) {
            share_for_a_while(&proxy);
        }
        direct.ask("AUTH default x; CONFIG SET requirepass secret");
        let mut stranger = proxy.connect();
        (0..50).for_each(|_| assert_eq!(stranger.codes("SET stranger 1"), "-NOAUTH"));
    });
    assert_eq!(direct.ask("EXISTS stranger"), ":0");
}

#[test]
fn wait_covers_a_write_that_went_in_a_shared_call() {
    let server = Server::start();
    let replica = server.replica(&[]);
    let proxy = Proxy::start(&server.url(), PATIENT);
    in_crowd(&proxy, &["PING"; 4], || {
        if server.is_at_least(7, 0) {
            share_for_a_while(&proxy);
        }
        let mut client = proxy.connect();
        ask_often(&mut client, "SET k 0", "+OK");
        // The replica has these, and so the last write on the client's own connection.
        server.run("SET other 1");
        wait_until("it has caught up", || replica.number("other") == 1);
        replica.signal("STOP");
        ask_often(&mut client, "SET k 1", "+OK");
        assert_eq!(client.ask("WAIT 1 200"), ":0");
        replica.signal("CONT");
        assert_eq!((client.ask("WAIT 1 0").as_str(), replica.number("k")), (":1", 1));
    });
}

#[test]
fn a_client_writes_to_the_server_that_it_reads_from_after_the_address_has_moved() {
    let (old, new) = (Server::start(), Server::start());
    let endpoint = Endpoint::before(&old);
    let proxy = Proxy::start(&endpoint.url(), PATIENT);
    in_crowd(&proxy, &["PING"; 4], || {
        wait_until("all have written", || (0..4).all(|one| old.number(&format!("n{one}")) > 0));
        if old.is_at_least(7, 0) {
            share_for_a_while(&proxy);
        }
        endpoint.move_to(&new);
        let mut client = proxy.connect();
        (1..=200).for_each(|count| assert_eq!(client.ask("INCR late"), format!(":{count}")));
    });
    assert_eq!([old.number("late"), new.number("late")], [0, 200]);
}

#[test]
fn a_login_that_reset_or_a_block_has_ended_is_not_shared() {
    let users = ["user default on nopass ~own ~verdis:* +@all", "user admin on >pw ~* +@all"];
    let server = Server::with(&users);
    let proxy = Proxy::start(&server.url().replace("://", "://admin:pw@"), PATIENT);
    in_crowd(&proxy, &["PING"; 4], || {
        for step in ["RESET", "MULTI; AUTH default any; EXEC"] {
            let mut client = proxy.connect();
            ask_often(&mut client, "SET own 1", "+OK");
            // Redis 6.2 leaves a client logged out after RESET.
            if client.ask(&format!("{step}; ACL WHOAMI")).ends_with("default") {
                ask_often(&mut client, "SET own 1", "+OK");
            }
            (0..20).for_each(|_| assert!(client.ask("INCR secret").starts_with("-NO")));
        }
    });
}
