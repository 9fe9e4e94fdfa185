use std::time::{Duration, Instant};

use super::info::Replication;
use super::{Contact, ReplicaWait, Replicas, WaitStep, cluster};
use crate::connection::Request;
use crate::resp::{Frames, Reply};

#[test]
fn only_replicas_that_are_online_and_report_count() {
    let info = "role:master\r\nconnected_slaves:3\r\n\
        slave0:ip=::1,port=1,state=online,offset=90,lag=1\r\n\
        slave1:ip=10.0.0.2,port=1,state=online,offset=100,lag=2\r\n\
        slave2:ip=10.0.0.3,port=1,state=wait_bgsave,offset=0,lag=0\r\nmaster_repl_offset:100\r\n";
    let seen = Replication::parse(info);
    assert_eq!((seen.online(), seen.alive(), seen.at_offset(seen.offset)), (2, 1, 0));
    assert_eq!(Replication::parse(&info.replace("role:master", "role:slave")).online(), 0);
}

/// At second 100, after a shortfall of a second. Each of `others` is a ping, a pong and a link.
fn contact(replica_link: &str, others: [&str; 3]) -> Option<Contact> {
    contact_with("slave a", replica_link, others)
}

fn contact_with(replica_role: &str, replica_link: &str, others: [&str; 3]) -> Option<Contact> {
    let line = |id: &str, role: &str, state: &str, slots: &str| {
        let (times, link) = state.rsplit_once(' ').unwrap();
        format!("{id} host:1@2 {role} {times} 1 {link}{slots}\n")
    };
    let nodes = [
        line("a", "myself,master -", "0 0 connected", " 0-9"),
        line("r", replica_role, &format!("0 90000 {replica_link}"), ""),
        line("b", "master -", others[0], " 10-19"),
        line("c", "master -", others[1], " 20-29"),
        line("s", "slave b", others[2], ""),
    ];
    let (time, nodes) = (Request::of(["100", "0"]).wire, nodes.concat());
    let nodes = format!("${}\r\n{nodes}\r\n", nodes.len());
    cluster::contact((Reply::new(&time), Reply::new(nodes.as_bytes())), Duration::from_secs(1), 0)
}

#[test]
fn a_clusters_master_is_in_touch_if_it_hears_voters_or_has_seen_its_replica_end() {
    let (fresh, old) = ("0 99500 connected", "0 98000 connected");
    let (overdue, closed) = ("99000 98000 connected", "0 98000 disconnected");
    assert_eq!(contact("connected", [fresh, old, old]), Some(Contact::InTouch));
    assert_eq!(contact("disconnected", [old, old, old]), Some(Contact::InTouch));
    // Another master's replica on the same side of a partition has no vote.
    assert_eq!(contact("connected", [old, old, fresh]), Some(Contact::OutOfTouch));
    assert_eq!(contact("disconnected", [closed, overdue, fresh]), Some(Contact::OutOfTouch));
    assert_eq!(contact_with("slave -", "connected", [old, old, old]), Some(Contact::OutOfTouch));
    assert_eq!(contact_with("slave c", "connected", [old, old, old]), Some(Contact::NoReplicas));
}

fn bulk(text: &str) -> String {
    format!("${}\r\n{text}\r\n", text.len())
}

/// `None` if the connection must end without confirming its write, whose reply was `write`.
fn answer(wait: &mut ReplicaWait, write: &str, replies: &str, now: Instant) -> Option<WaitStep> {
    let replies = Frames::new(replies.as_bytes());
    wait.answered(replies, Some(write.as_bytes()), now, &mut Request::default()).ok()
}

/// Connections whose writes have each begun to wait for a Cluster's master with one replica.
fn waiting<const N: usize>(now: Instant) -> [ReplicaWait; N] {
    let replicas = Replicas::new(None, Duration::MAX);
    let begin = || {
        let mut wait = ReplicaWait::new(replicas.clone(), true, Duration::MAX).unwrap();
        wait.begin(now, &mut Request::default());
        wait
    };
    let info = bulk("role:master\r\nslave0:state=online,offset=1,lag=0\r\n");
    assert_eq!(answer(&mut begin(), ":1\r\n", &info, now), Some(WaitStep::Again));
    std::array::from_fn(|_| begin())
}

#[test]
fn no_connection_confirms_a_write_once_its_master_has_become_a_replica() {
    let now = Instant::now();
    let [mut first, mut second, mut third] = waiting(now);
    assert_eq!(answer(&mut third, ":1\r\n", ":0\r\n", now), Some(WaitStep::Again));
    let refusal = "-ERR WAIT cannot be used with replica instances\r\n";
    assert_eq!(answer(&mut first, ":1\r\n", refusal, now), None);
    assert_eq!(answer(&mut second, ":1\r\n", refusal, now), None);
    let look = [bulk("role:slave\r\n"), "*0\r\n".to_owned(), bulk("")].concat();
    assert_eq!(answer(&mut third, ":1\r\n", &look, now), None);
}

#[test]
fn a_write_that_a_replica_has_redirected_keeps_its_reply() {
    let now = Instant::now();
    let [mut wait] = waiting(now);
    wait.connection_lost();
    wait.begin(now, &mut Request::default());
    let step = answer(&mut wait, "-MOVED 1 host:1\r\n", &bulk("role:slave\r\n"), now);
    assert_eq!(step, Some(WaitStep::Confirmed));
}
