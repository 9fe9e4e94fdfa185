//! twemproxy, which hangs up at every command that it does not know.

use std::net::TcpStream;
use std::process::{Child, Command, Stdio};

use testkit::{Server, free_port, wait_until};

use crate::support::{Desk, lines};

struct Proxy(Child);

impl Drop for Proxy {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

#[test]
fn plain_commands_pass_and_the_rest_is_refused_with_the_cause() {
    let (shards, port) = ([Server::start(), Server::start()], free_port());
    let desk = Desk::new(format!("redis://127.0.0.1:{port}"));
    let [first, second] = shards.each_ref().map(Server::port);
    let servers = format!("  servers:\n    - 127.0.0.1:{first}:1\n    - 127.0.0.1:{second}:1\n");
    desk.write("pool.yml", format!("pool:\n  listen: 127.0.0.1:{port}\n  redis: true\n{servers}"));
    let start = |program| {
        let mut command = Command::new(program);
        command.args(["-a", "127.0.0.1", "-s", &free_port().to_string(), "-c"]);
        command.arg(desk.path("pool.yml")).stderr(Stdio::null()).spawn()
    };
    let started = start("nutcracker").or_else(|_| start("/usr/sbin/nutcracker"));
    let _proxy = Proxy(started.expect("this test needs nutcracker; run scripts/test --matrix"));
    wait_until("twemproxy listens", || TcpStream::connect(("127.0.0.1", port)).is_ok());

    desk.write("f", lines(5000, |n| format!("INCR {n}:counter")));
    desk.run("run f", 0);
    desk.run("run f --job plain --allow-at-most-once", 0);
    for line in ["run f --job j", "run f --actor me", "run f -3", "update k --create -- echo"] {
        let ended = desk.try_run(line).says("twemproxy");
        assert!(matches!(ended.code, Some(2 | 4)), "{line}: {}", ended.stderr);
    }
    let held = |shard: &Server| -> Vec<i64> {
        shard.query(&format!("MGET {}", shard.query::<Vec<String>>("KEYS *:counter").join(" ")))
    };
    assert_eq!(shards.iter().flat_map(held).collect::<Vec<_>>(), [2; 5000]);
}
