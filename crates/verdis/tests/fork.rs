//! Clients in a forked child. This is a program of its own, since a child would keep the sockets of
//! other tests open.
#![cfg(unix)]

use std::collections::HashSet;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use fork::Fork;
use testkit::{Server, cmd};
use verdis::{Batch, blocking};

/// Runs `work` in a child process, and fails if it panics or hangs.
fn in_child(work: impl FnOnce()) {
    let Fork::Parent(child) = fork::fork().unwrap() else {
        std::thread::spawn(|| {
            std::thread::sleep(Duration::from_secs(60));
            std::process::exit(2);
        });
        std::process::exit(catch_unwind(AssertUnwindSafe(work)).is_err().into());
    };
    assert_eq!(fork::waitpid(child).unwrap(), 0);
}

fn counted_once(id: &str) -> Batch {
    let mut batch = Batch::new();
    batch.push(cmd("INCR n")).once(id);
    batch
}

#[test]
fn a_child_has_connections_and_ids_of_its_own() {
    let server = Server::start();
    let connected = blocking::Client::connect(server.url()).unwrap();
    let unused = verdis::Client::builder(server.url()).build().unwrap();
    let connection_id = || connected.run(cmd("CLIENT ID")).decode::<i64>().unwrap();
    let parents = connection_id();
    // Each call notes an id that it drew, in the receipt of a void and in a sequence's ticket.
    let draw_ids = |name: &str| {
        connected.void_id(name).unwrap();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let ticket = runtime.block_on(unused.sequence()).unwrap().ticket();
        connected.run(cmd("SADD tickets").arg(ticket).clone()).to_result().unwrap();
    };
    for name in ["first", "second"] {
        in_child(|| {
            assert_ne!(connection_id(), parents);
            draw_ids(name);
            connected.run(counted_once("shared")).to_result().unwrap();
            let fresh = blocking::Client::connect(server.url()).unwrap();
            in_child(|| fresh.run(cmd("INCR grandchild")).to_result().unwrap());
        });
    }
    draw_ids("parent");
    assert_eq!((connection_id(), server.number("n"), server.number("grandchild")), (parents, 1, 2));
    let writer = |name| {
        let receipt: String = server.query(&format!("GET verdis:receipt:{name}"));
        receipt.split(' ').nth(3).unwrap().to_owned()
    };
    assert_eq!(HashSet::from(["first", "second", "parent"].map(writer)).len(), 3);
    assert_eq!(server.query::<usize>("SCARD tickets"), 3);
}
