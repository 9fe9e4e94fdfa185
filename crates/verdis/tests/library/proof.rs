//! When a missing receipt is proof, and when it is not.

use std::time::Duration;

use testkit::Server;
use verdis::drill::Fault;
use verdis::{Cause, Receipts, Report};

use crate::support::{NO_RETRY, Rig, as_user, letters, once, until};

async fn lose(rig: &Rig, fault: Fault) -> Report {
    rig.drill.inject(fault);
    let report = rig.client.run(once("a", "INCR n")).await;
    assert_eq!((letters(&report).as_str(), rig.drill.fired()), ("U", 1));
    report
}

async fn assert_unprovable(rig: &Rig, lost: &Report, cause: Cause) {
    let resent = rig.client.run(lost.follow_up_including_unknown(|_| true)).await;
    let voided = rig.client.void(lost.get(0).unwrap()).await.unwrap();
    let voided_again = rig.client.void(lost.get(0).unwrap()).await.unwrap();
    for report in [resent, voided, voided_again] {
        assert_eq!((letters(&report).as_str(), report.get(0).unwrap().cause()), ("U", Some(cause)));
    }
}

/// Evicts every key with a TTL. Receipts have one if they were written while the server evicted nothing.
fn evict(server: &Server) {
    server.run("CONFIG SET maxmemory-policy volatile-lru");
    server.run("CONFIG SET maxmemory 1");
    testkit::wait_until("the receipts are evicted", || {
        server.query::<Vec<String>>("KEYS verdis:*").is_empty()
    });
    server.run("CONFIG SET maxmemory 1gb");
}

#[tokio::test]
async fn an_expired_receipt_proves_nothing() {
    let rig = Rig::with(|builder| {
        builder.retry(NO_RETRY).receipts(Receipts::new().ttl(Duration::from_secs(1)))
    })
    .await;
    let lost = lose(&rig, Fault::lose_reply("INCR")).await;
    until("it expires", || rig.server.query::<i64>("EXISTS verdis:receipt:a") == 0).await;
    assert_unprovable(&rig, &lost, Cause::ReceiptExpired).await;
    assert_eq!(rig.server.number("n"), 1);
}

#[tokio::test]
async fn an_evicted_receipt_proves_nothing() {
    let rig = Rig::with(|builder| builder.retry(NO_RETRY)).await;
    let lost = lose(&rig, Fault::lose_reply("INCR")).await;
    evict(&rig.server);
    assert_unprovable(&rig, &lost, Cause::ReceiptEvicted).await;
    assert_eq!(rig.server.number("n"), 1);
    assert_eq!(letters(&rig.client.run(once("fresh", "INCR m")).await), "C");
}

#[tokio::test]
async fn after_an_eviction_a_rivals_receipt_does_not_show_that_a_commit_never_ran() {
    for (evicts, expected) in [(true, ("unknown", 2)), (false, ("committed", 1))] {
        let Rig { server, drill, client, direct } = &Rig::start().await;
        let add = async |client: &verdis::Client| {
            let body = async |tx: &mut verdis::Tx| Ok(tx.queue(testkit::cmd("INCR n")));
            client.transaction(["n"]).once("a").run(body).await
        };
        drill.inject(Fault::stall("INCR"));
        let (first, _) = tokio::join!(add(client), async {
            until("the first has committed", || server.number("n") == 1).await;
            evicts.then(|| evict(server));
            _ = add(direct).await;
            server.run("CLIENT KILL TYPE normal");
        });
        assert_eq!((first.as_str(), server.number("n")), expected);
    }
}

#[tokio::test]
async fn a_commit_in_doubt_is_blocked_once_a_full_server_has_room_again() {
    let patient = verdis::Retry::new().attempts(10_000).deadline(Duration::from_secs(60));
    let Rig { server, drill, client, .. } = &Rig::with(|builder| builder.retry(patient)).await;
    drill.inject(Fault::hold("INCR"));
    let body = async |tx: &mut verdis::Tx| {
        (tx.attempt() == 2).then(|| server.run("CONFIG SET maxmemory 1"));
        Ok(tx.queue(testkit::cmd("INCR n")))
    };
    let (outcome, ()) = tokio::join!(client.transaction(["n"]).once("a").run(body), async {
        until("the fence has been refused a few times", || server.calls("eval") > 6).await;
        server.run("CONFIG SET maxmemory 0");
    });
    drill.release();
    drill.settle().await;
    assert_eq!((outcome.as_str(), server.number("n")), ("rejected", 0));
}

#[tokio::test]
async fn a_late_original_is_harmless_even_after_its_receipt_is_gone() {
    let evicting =
        Rig::on(Server::with(&["maxmemory 1gb", "maxmemory-policy allkeys-lru"]), |builder| {
            builder.receipts(Receipts::new().assume_no_eviction(true))
        })
        .await;
    let expiring =
        Rig::with(|builder| builder.receipts(Receipts::new().ttl(Duration::from_secs(1)))).await;
    for rig in [&evicting, &expiring] {
        rig.drill.inject(Fault::hold("INCR"));
        assert_eq!(letters(&rig.client.run(once("a", "INCR n")).await), "C");
    }
    evict(&evicting.server);
    until("it expires", || expiring.server.query::<i64>("EXISTS verdis:receipt:a") == 0).await;
    for rig in [&evicting, &expiring] {
        rig.drill.release();
        rig.settle(1).await;
        assert_eq!((rig.server.number("n"), rig.server.calls("eval")), (1, 2));
    }
}

#[tokio::test]
async fn after_a_restart_only_a_server_that_can_have_evicted_the_receipt_is_in_doubt() {
    let volatile = &["maxmemory 1gb", "maxmemory-policy volatile-lru"][..];
    for (lines, before, expected) in [
        (&[][..], "noeviction", "C"),
        (volatile, "volatile-lru", "C"),
        (volatile, "noeviction", "U"),
    ] {
        let mut rig = Rig::on(Server::with(lines), |builder| builder.retry(NO_RETRY)).await;
        rig.server.run(&format!("CONFIG SET maxmemory-policy {before}"));
        let lost = lose(&rig, Fault::cut_before("INCR")).await;
        rig.server.restart();
        assert_eq!(
            letters(&rig.client.run(lost.follow_up_including_unknown(|_| true)).await),
            expected
        );
    }
}

#[tokio::test]
async fn without_info_the_caller_must_vouch_for_the_server() {
    for (rules, vouches, expected) in
        [("-info", false, "U"), ("-info", true, "C"), ("-time", true, "U")]
    {
        let server = Server::start();
        let login = as_user(&server, &format!("+@all {rules}"));
        let rig = Rig::on(server, |builder| {
            login(builder).receipts(Receipts::new().assume_no_eviction(vouches))
        })
        .await;
        rig.drill.inject(Fault::lose_reply("INCR"));
        assert_eq!(letters(&rig.client.run(once("found", "INCR n")).await), "C");
        rig.drill.inject(Fault::cut_before("INCR"));
        let report = rig.client.run(once("missing", "INCR n")).await;
        assert_eq!(letters(&report), expected, "{rules}");
        assert_eq!(
            report.get(0).unwrap().cause(),
            (expected == "U").then_some(Cause::ReceiptUnverifiable)
        );
        rig.settle(2).await;
    }
}
