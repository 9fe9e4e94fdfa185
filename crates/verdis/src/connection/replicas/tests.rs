use std::time::Duration;

use super::info::Replication;
use super::{Contact, cluster};
use crate::connection::Request;
use crate::resp::Reply;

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
