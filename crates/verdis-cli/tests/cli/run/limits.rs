//! `verdis run` at the limits of its disk, its memory and its server.

use std::io::Write;

use testkit::{Cluster, free_port};

use crate::support::{Desk, direct, lines};

#[test]
fn an_output_file_that_cannot_grow_keeps_whole_lines_and_stops_the_run() {
    let (server, desk) = direct();
    desk.write("f", lines(50_000, |_| "INCR n".into()));
    let ended = desk.run_limited("-f 300", "run f --report r").says("cannot write r");
    assert!(ended.code == Some(4) && !desk.rows("r").is_empty() && desk.read("r").ends_with('\n'));
    desk.run(ended.suggestion(), 0);
    assert_eq!(server.number("n"), 50_000);

    desk.write("f", lines(50_000, |_| "LPUSH n 1234567".into()));
    desk.run_limited("-f 300", "run f --failed-out failed").says("cannot write failed");
    assert!(
        desk.read("failed")
            .lines()
            .all(|line| line.ends_with("value") || line == "LPUSH n 1234567")
    );
    desk.write("f", "INCR n");
    assert_eq!(desk.run_limited("-f 0", "run f --summary s").says("cannot write s").code, Some(1));
}

#[test]
#[cfg(target_os = "linux")]
fn a_large_value_takes_two_copies_or_is_refused_by_name() {
    let (server, desk) = direct();
    let write = |head: &str, mebibytes: usize, tail: &str| {
        let (mut file, piece) =
            (std::fs::File::create(desk.path("f")).unwrap(), vec![b'x'; 1 << 20]);
        file.write_all(head.as_bytes()).unwrap();
        (0..mebibytes).for_each(|_| file.write_all(&piece).unwrap());
        file.write_all(tail.as_bytes()).unwrap();
    };
    let resp = format!("*3\r\n$6\r\nAPPEND\r\n$1\r\nk\r\n${}\r\n", 100 << 20);
    for (head, tail, flags) in [
        (r#"["APPEND", "k", ""#, r#""]"#, ""),
        (&resp, "\r\n", "--job j"),
        (&resp, "\r\n", "--job k --once"),
    ] {
        write(head, 100, tail);
        let ended = desk.run_limited("-d 280000", &format!("run f --timeout 1m {flags}"));
        assert_eq!(
            (ended.code, server.query("STRLEN k")),
            (Some(0), 100 << 20),
            "{flags}: {}",
            ended.stderr
        );
        server.run("DEL k");
        for limit in ["-d 80000", "-d 180000"] {
            assert_eq!(
                desk.run_limited(limit, "run f")
                    .says("f:1: this process has too little memory")
                    .code,
                Some(2)
            );
        }
    }
    // A sparse file, whose second line is 1 GiB long.
    desk.write("f", "PING\n");
    std::fs::File::options().write(true).open(desk.path("f")).unwrap().set_len(1 << 30).unwrap();
    assert_eq!(
        desk.run_limited("-d 80000", "run f").says("f:2: the line is longer than 513 MiB").code,
        Some(2)
    );
}

#[test]
fn check_finds_what_no_node_can_take() {
    let cluster = Cluster::with(false, &["proto-max-bulk-len 1mb"]);
    let desk = Desk::new(cluster.url());
    for (line, message) in [
        ("MSET a 1 b 2".to_owned(), "f:2: its keys are in different slots"),
        ("MULTI\nINCR a\nINCR b\nEXEC".to_owned(), "f:2: its keys are in different slots"),
        ("SELECT 99".to_owned(), "f:2:"),
        ("DBSIZE".to_owned(), "f:2: DBSIZE cannot run on a Cluster"),
        (
            format!("SET a {}", "x".repeat(2 << 20)),
            "f:2: an argument is longer than the server's proto-max-bulk-len",
        ),
    ] {
        desk.write("f", format!("INCR n\n{line}"));
        desk.run("run f --check", 2).says(message);
    }
    desk.run(&format!("run f --check -p {}", free_port()), 0)
        .says("not checked against the server");
    desk.write("f", "MSET {a}1 1 {a}2 2\nMULTI\nEXEC");
    desk.run("run f --check", 0);
    assert!(cluster.nodes.iter().all(|node| node.query::<i64>("DBSIZE") == 0));
}
