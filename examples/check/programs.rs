//! Runs the example programs, also through a cut connection.

use std::process::Command;

use testkit::Server;
use verdis::Client;
use verdis::drill::{Drill, Fault};

/// What the example prints. It must succeed, and leave none but demo keys.
fn run(server: &Server, name: &str, arguments: &[&str]) -> String {
    let program = std::env::current_exe().unwrap().with_file_name("../examples").join(name);
    let output = Command::new(program).args(arguments).output();
    let output = output.expect("plain `cargo test` builds the examples");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let keys: Vec<String> = server.query("KEYS *");
    assert!(!keys.is_empty() && keys.iter().all(|key| key.starts_with("verdis-demo:")), "{keys:?}");
    String::from_utf8(output.stdout).unwrap()
}

async fn drill(server: &Server, fault: Fault) -> Drill {
    let drill = Drill::start(&Client::connect(server.url()).await.unwrap()).await.unwrap();
    drill.inject(fault);
    drill
}

#[tokio::test(flavor = "multi_thread")]
async fn the_cache_is_filled_through_a_cut() {
    let server = Server::start();
    let drill = drill(&server, Fault::lose_reply("SET").after(3)).await;
    let expected = [
        "tea: cached",
        "tea: was cached already",
        "milk: refused, and not worth another try",
        "rice: may be cached; sending it again",
        "rice: cached, by this program or another",
    ];
    assert!(run(&server, "cache_refresh", &[&drill.url()]).lines().eq(expected));
    assert_eq!((drill.fired(), server.query::<i64>("DBSIZE")), (1, 2));
}

#[tokio::test(flavor = "multi_thread")]
async fn each_transfer_is_paid_once_through_a_lost_reply() {
    let server = Server::start();
    let drill = drill(&server, Fault::lose_reply("DECRBY")).await;
    let printed = run(&server, "transfer", &[&drill.url()]);
    for line in ["order-1: was paid before", "order-3: not paid: 500", "checking 45, savings 55"] {
        assert!(printed.contains(line), "{printed}");
    }
    assert_eq!((drill.fired(), server.calls("decrby")), (1, 2));
}

#[test]
fn the_projection_counts_each_order_once() {
    let (server, folder) = (Server::start(), tempfile::tempdir().unwrap());
    let file = folder.path().join("totals.db");
    assert_eq!(
        run(&server, "projection", &[&server.url(), file.to_str().unwrap()]),
        "2 applied, 0 repeated\n1 applied, 1 repeated\ncustomer 7: 625\ncustomer 8: 250\n"
    );
}
