//! What a server has written as its append-only file.

use testkit::{Server, cmd, pipe, wait_until};

use crate::support::{Desk, direct};

/// A folder since Redis 7, and a file before.
fn append_only(server: &Server) -> String {
    let name = if server.is_at_least(7, 0) { "appendonlydir" } else { "appendonly.aof" };
    server.folder().join(name).display().to_string()
}

fn rewrite(server: &Server) {
    server.run("BGREWRITEAOF");
    wait_until("the rewrite has ended", || {
        ["aof_rewrite_in_progress", "aof_rewrite_scheduled"]
            .iter()
            .all(|field| server.info(field) == "0")
    });
}

fn write_all_types(server: &Server) {
    let script = "redis.call('INCR', 'n') redis.call('SELECT', 2) redis.call('INCR', 'n')";
    let mut commands = pipe(&[
        "INCR n",
        "SET lasting v EX 9000",
        "HSET h a 1",
        "ZADD z 1.5 a",
        "SADD set 1 2",
        "XADD s * a 1",
        "XGROUP CREATECONSUMER s g c",
        "XREADGROUP GROUP g c STREAMS s >",
        "MULTI",
        "INCR n",
        "RPUSH l a",
        "EXEC",
    ]);
    commands.cmd("SET").arg("binary").arg(b"\r\n*1\r\n\xff\0");
    commands.cmd("RPUSH").arg("l").arg(Vec::from_iter(0..10_000));
    commands.cmd("EVAL").arg(script).arg(0).cmd("INCR").arg("n");
    commands.exec(&mut server.connect().unwrap()).unwrap();
}

fn contents(server: &Server) -> String {
    let reads = [
        "MGET n lasting binary",
        "HGETALL h",
        "ZRANGE z 0 -1 WITHSCORES",
        "SCARD set",
        "XRANGE s - +",
        "XPENDING s g",
        "LRANGE l 0 -1",
        "EXISTS flushed",
        "SELECT 2",
        "GET n",
    ];
    let values: Vec<verdis::redis::Value> =
        pipe(&reads).query(&mut server.connect().unwrap()).unwrap();
    format!("{values:?}")
}

#[test]
fn it_loads_before_and_after_a_rewrite() {
    for is_rewritten in [false, true] {
        let source = Server::with(&["appendonly yes", "appendfsync always"]);
        source.run("SET flushed 1");
        source.run("FLUSHALL");
        source.run("XGROUP CREATE s g 0 MKSTREAM");
        _ = source.try_query::<()>(&cmd("CONFIG SET aof-timestamp-enabled yes"));
        write_all_types(&source);
        if is_rewritten {
            source.run("CONFIG SET aof-use-rdb-preamble no");
            rewrite(&source);
            write_all_types(&source);
        }
        for (flags, runs) in [("", 1), ("--job j", 2), ("--job j --once", 2)] {
            let (target, desk) = direct();
            for _ in 0..runs {
                desk.run(&format!("run {} {flags}", append_only(&source)), 0);
            }
            assert!(contents(&target) == contents(&source), "{flags}");
            assert!(target.query::<i64>("TTL lasting") > 8000);
        }
    }
}

#[test]
fn one_that_holds_a_snapshot_is_refused_with_the_way_on() {
    let source = Server::with(&["appendonly yes"]);
    source.run("SET k v");
    rewrite(&source);
    let desk = Desk::new(source.url());
    desk.run(&format!("run {}", append_only(&source)), 2).says("aof-use-rdb-preamble no");
}

#[test]
fn a_manifest_stands_for_its_files_and_an_old_expiry_time_gets_a_warning() {
    let (server, desk) = direct();
    let write = |name, lines: &[&str]| desk.write(name, pipe(lines).get_packed_pipeline());
    write("old", &["RPUSH l history"]);
    write("base", &["RPUSH l base"]);
    write("incr", &["RPUSH l increment", "SET k v", "PEXPIREAT k 1500000000000"]);
    let manifest = "file incr seq 2 type i\nfile old seq 1 type h\nfile base seq 2 type b\n";
    desk.write("a.manifest", manifest);
    desk.run("run a.manifest", 0).says("a.manifest:4: an expiry time has passed");
    desk.write("copy.txt", manifest);
    desk.run("run copy.txt", 2).says("name that folder");
    assert_eq!(server.query::<Vec<String>>("LRANGE l 0 -1"), ["base", "increment"]);
}
