//! What a server says of its commands, and guards that are switched on while a client is connected.

use testkit::{Endpoint, Server, cmd, pipe};
use verdis::drill::Fault;
use verdis::{Batch, Cause, Client, Outcome, Retry};

use crate::support::{Rig, code, letters, once};

#[tokio::test]
async fn an_answer_to_command_that_is_no_table_counts_as_denied() {
    for answer in ["{}", "false", "'OK'", "{{'x'}}", "{err='ERR command not supported'}"] {
        let server = Server::start();
        let endpoint = Endpoint::before(&server);
        endpoint.answer_command_with(&format!("redis.call('INCR', 'asked') return {answer}"));
        let client = Client::builder(endpoint.url()).exactly_once(true).connect().await.unwrap();
        let mut batch = once("a", "INCR n");
        batch.push(cmd("INCR n"));
        batch.push_group(pipe(&["INCR n", "INCR n"]));
        assert_eq!(letters(&client.run(batch).await), "CCCC", "{answer}");
        assert!(server.number("n") == 4 && server.number("asked") > 0, "{answer}");
        assert_eq!(server.query::<Vec<String>>("KEYS verdis:session*").len(), 1, "{answer}");

        // Without the table a write would pass for a read, and leave no trail.
        let mut audited = Batch::from(cmd("INCR n"));
        audited.actor("ann");
        let cause = client.run(audited).await.get(0).unwrap().cause();
        assert_eq!((cause, server.number("n")), (Some(Cause::Denied), 4), "{answer}");
    }
}

/// A server whose pop has a name that Verdis does not know, and a read that moves a cursor.
fn with_new_commands() -> (Server, Endpoint) {
    let server = Server::with(&["rename-command BLPOP NEWPOP", "rename-command LLEN FT.CURSOR"]);
    let endpoint = Endpoint::before(&server);
    endpoint.answer_command_with(
        "local function entry(name, ...) return {name, -2, {...}, 1, 1, 1} end
        return {entry('get', 'readonly'), entry('incr', 'write'), entry('ft.cursor', 'readonly'),
            entry('newpop', 'write', 'blocking'), entry('xreadgroup', 'write', 'blocking')}",
    );
    (server, endpoint)
}

#[tokio::test]
async fn a_command_that_is_flagged_as_blocking_is_put_in_no_script() {
    let (server, endpoint) = with_new_commands();
    let client = Client::connect(endpoint.url()).await.unwrap();
    let (mut audited, mut in_sequence) = (Batch::from(cmd("NEWPOP l 1")), cmd("NEWPOP l 1").into());
    audited.actor("ann");
    client.sequence().await.unwrap().append(&mut in_sequence).await.unwrap();
    for batch in [once("a", "NEWPOP l 1"), audited, in_sequence] {
        let error = client.run(batch).await.to_result().unwrap_err();
        assert!(error.to_string().contains("a script cannot block"), "{error}");
    }
    server.add_entries("s", 1..=1);
    let templates = client.template_sink(["NEWPOP l {{n}}".parse().unwrap()]);
    let closure = client.commands_sink("l", |_, batch| Ok(_ = batch.push(cmd("NEWPOP l 1"))));
    for sink in [templates, closure] {
        let error = client.replay("s", ..).run(sink).await.unwrap_err();
        assert!(format!("{error:?}").contains("a script cannot block"), "{error:?}");
    }
    // This one has the flag too, and blocks only with an option.
    server.run("XGROUP CREATE s g 0");
    assert_eq!(letters(&client.run(once("b", "XREADGROUP GROUP g c STREAMS s >")).await), "C");
}

#[tokio::test]
async fn a_read_that_moves_a_cursor_is_never_sent_again() {
    let (server, endpoint) = with_new_commands();
    let client = Client::connect(endpoint.url()).await.unwrap();
    server.run(&format!("REPLICAOF 127.0.0.1 {}", testkit::free_port()));
    let report = client.run(pipe(&["INCR n", "FT.CURSOR c"])).await;
    assert_eq!((letters(&report).as_str(), server.calls("llen")), ("FC", 1));

    let rig = Rig::on(Server::with(&["rename-command LLEN FT.CURSOR"]), |builder| builder).await;
    rig.drill.inject(Fault::lose_reply("FT.CURSOR"));
    let mut batch = once("a", "INCR n");
    batch.push(cmd("FT.CURSOR c"));
    assert_eq!(letters(&rig.client.run(batch).await), "CU");
    rig.settle(1).await;
    assert_eq!(rig.server.calls("llen"), 1);
}

#[tokio::test]
async fn min_replicas_holds_as_soon_as_it_is_switched_on() {
    // The master has one replica, so 1 is met and 2 is not.
    for (needed, kind) in
        [1, 2].into_iter().flat_map(|needed| (0..5).map(move |kind| (needed, kind)))
    {
        let server = Server::start();
        let _replica = server.replica(&[]);
        let client = Client::builder(server.url()).retry(Retry::new().attempts(3));
        let client = client.connect().await.unwrap();
        let mut sequence = client.sequence().await.unwrap();
        server.add_entries("s", 1..=1);
        let mut write = async |id: &str| {
            let mut batch = if kind == 0 { once(id, "INCR n") } else { cmd("INCR n").into() };
            match kind {
                1 => _ = batch.actor("ann"),
                2 => sequence.append(&mut batch).await.unwrap(),
                3 => {
                    let transaction = client.transaction(["n"]).once(id);
                    let outcome = transaction.run(async |tx| Ok(tx.queue(cmd("INCR n")))).await;
                    return matches!(outcome, Outcome::Committed { .. });
                }
                4 => {
                    let sink = client.template_sink(["INCRBY n {{n}}".parse().unwrap()]);
                    return client.replay("s", ..).run(sink).await.is_ok();
                }
                _ => {}
            }
            let report = client.run(batch).await;
            assert!(letters(&report) != "F" || code(&report, 0) == "NOREPLICAS");
            letters(&report) == "C"
        };
        assert!(write("a").await);
        server.run(&format!("CONFIG SET min-replicas-to-write {needed}"));
        let is_allowed = server.try_query::<()>(&cmd("INCR plain")).is_ok();
        assert_eq!(is_allowed, needed == 1);
        let outcome = (write("b").await, server.number("n"));
        assert_eq!(outcome, (is_allowed, 1 + i64::from(is_allowed)), "{needed} for {kind}");
    }
}
