//! What the log says, and how often.

use serde_json::Value;
use testkit::{Server, wait_until};

use super::start;
use super::support::Wire;
use crate::support::Desk;

#[test]
fn a_line_names_the_client_the_server_and_the_cause() {
    let (mut server, proxy) = start();
    server.kill();
    let mut client = proxy.connect();
    client.send("INCR n");
    let port = server.port();
    let own = client.socket.local_addr().unwrap();
    let fields = format!(r#"cause="unreachable" client="{own}" server="127.0.0.1:{port}""#);
    wait_until("it is logged", || proxy.desk.read("stderr").contains(&fields));
}

#[test]
fn a_json_log_is_all_json_and_counts_what_an_outage_would_repeat() {
    let mut server = Server::start();
    let desk = Desk::new(server.url());
    let running = desk.spawn("proxy --listen 0 --log-format json --retry-for 500ms --timeout 20s");
    wait_until("it listens", || desk.read("stderr").contains("listening on"));
    let rows = desk.rows("stderr");
    let address =
        rows.iter().find_map(|row| row["message"].as_str()?.strip_prefix("listening on "));
    server.kill();
    let mut clients: Vec<_> = (0..100).map(|_| Wire::to(address.unwrap())).collect();
    clients.iter_mut().for_each(|client| client.send("INCR n"));
    clients.iter_mut().for_each(|client| assert_eq!(client.next(), "closed"));
    running.signal("TERM");
    assert_eq!(running.wait(), Some(0));

    let rows = desk.rows("stderr");
    let is_refusal = |row: &&Value| row["message"].as_str().unwrap().contains("did not run");
    let refusals: Vec<_> = rows.iter().filter(is_refusal).collect();
    let left_out: u64 = refusals.iter().filter_map(|row| row["left_out"].as_u64()).sum();
    assert_eq!((rows.len() < 40, refusals.len() as u64 + left_out), (true, 100), "{rows:#?}");
    for name in ["time", "level", "client", "server", "cause"] {
        assert!(refusals.iter().all(|row| row[name].is_string()), "{name}");
    }

    let failed = desk.run("proxy --listen 0 --log-format json --pass-file absent", 2);
    assert_eq!(serde_json::from_str::<Value>(&failed.stderr).unwrap()["level"], "ERROR");
}
