//! Files with bad lines, scripts for redis-cli, and files of other kinds.

use testkit::Server;

use crate::support::{Desk, direct, lines};

fn keys(server: &Server) -> String {
    let mut keys: Vec<String> = server.query("KEYS *");
    keys.retain(|key| !key.starts_with("verdis:"));
    keys.sort();
    keys.join(" ")
}

#[test]
fn all_bad_lines_are_listed_and_the_rest_can_be_sent() {
    let line = |n| if n % 400 == 99 { "SET name O'Brien".into() } else { format!("INCR k{n}") };
    for flags in ["", "--job j", "--job j --once"] {
        let (server, desk) = direct();
        desk.write("f", lines(923, line));
        for check in ["--check", flags] {
            desk.run(&format!("run f {check}"), 2)
                .says("f:100: a single")
                .says("f:500: ")
                .says("f:900: ");
        }
        desk.run("run f --check --skip-bad-lines", 1)
            .says("920 commands would be sent, and 3 skipped");
        assert_eq!(keys(&server), "");
        for _ in 0..if flags.is_empty() { 1 } else { 2 } {
            desk.run(&format!("run f --skip-bad-lines --summary s {flags}"), 1)
                .says("f:100,500,900: skipped");
            assert_eq!(desk.counts("s", ["confirmed", "skipped"]), [920, 3]);
        }
        assert_eq!(server.calls("incr"), 920);
        desk.run("run f --lines 1-99,101-110 --summary s", 0);
        assert_eq!(desk.counts("s", ["confirmed"]), [109]);
    }
}

#[test]
fn the_list_of_bad_lines_has_a_limit() {
    let (_server, desk) = direct();
    desk.write("f", lines(5000, |_| "DEL a # note".into()));
    let checked = desk.run("run f --check", 2).says("f:100: ").says("4900 more bad lines");
    assert!(checked.stderr.lines().count() < 110);
}

#[test]
fn skipping_sends_no_half_of_a_block_or_value() {
    let (server, desk) = direct();
    for (file, sent) in [
        ("INCR a\nMULTI\nINCR b\nSET c 'x\nINCR d\nEXEC\nINCR e", "a e"),
        ("INCR a\nMULTI\nINCR b\nSUBSCRIBE c\nEXEC\nINCR e", "a e"),
        ("INCR a\nMULTI\nINCR b\nDISCARD\nINCR e", "a e"),
        ("INCR a\nMULTI \"\nINCR b\nEXEC\nINCR e", "a e"),
        ("INCR a\nMULTI\nINCR b\nINCR e", "a"),
        ("INCR a\nSET b \"one\nINCR c\nthree\"\nINCR e", "a e"),
        ("INCR a\nSET b \"one\nsay \\\"hi\\\"\nINCR c\nfour\"\nINCR e", "a e"),
        ("INCR a\nSET b \"one\nINCR c\n# three\"\nINCR e", "a e"),
        ("INCR a\nSET b \"one\nINCR c\n* a bullet\nfour\"\nINCR e", "a"),
        ("INCR a\nSELECT 1'\nINCR e", "a"),
        ("*2\r\n$4\r\nINCR\r\n$1\r\na\r\n*3\r\n$3\r\nSET\r\n$1\r\nb\r\n$99\r\nINCR c\r\n", "a"),
    ] {
        server.run("FLUSHALL");
        desk.write("f", file);
        desk.run("run f --skip-bad-lines", 1);
        assert_eq!(keys(&server), sent, "{file}");
    }
}

#[test]
fn a_script_for_redis_cli_may_log_in_and_quit() {
    let server = Server::with(&["user app on >secret ~app:* +@all"]);
    let desk = Desk::new(server.url());
    desk.write("f", "# seed\nAUTH app secret\nINCR app:n\nINCR other\nquit\n");
    let ended = desk
        .run("run f --report r --show-values --failed-out failed", 1)
        .says("f:4: failed: NOPERM");
    assert!(!(ended.stderr + &desk.read("r") + &desk.read("failed")).contains("secret"));
    desk.write("f", "AUTH app wrong\nINCR app:n");
    desk.run("run f", 2);
    desk.write("f", "INCR app:n\nexit\nFLUSHALL");
    desk.run("run f", 2).says("f:2: redis-cli would stop here");
    assert_eq!((server.number("app:n"), server.number("other")), (1, 0));

    server.run("CONFIG SET requirepass hunter2");
    desk.write("f", "auth hunter2\nINCR n\nEXIT");
    for flags in ["", "--job a", "--job a", "--job b --once", "--job b --once --state lost.db"] {
        desk.run(&format!("run f {flags} --summary s"), 0);
        assert_eq!(desk.counts("s", ["confirmed"]), [1]);
    }
    desk.write("f", "AUTH hunter2\nGET n");
    assert_eq!(desk.run("run f --show-values", 0).stdout, "f:2: \"3\"\n");
}

#[test]
fn a_file_of_another_kind_is_named_with_the_way_on() {
    let (server, desk) = direct();
    server.run("SET k v");
    server.run("SAVE");
    let snapshot = std::fs::read(server.folder().join("dump.rdb")).unwrap();
    let files: [(&[u8], _); 9] = [
        (b"user,amount\nann,5\n", "--command"),
        (b"first name;note\nann lee;it's\n", "this is a table"),
        (b"{\"user\": \"ann\"}\n", "table of JSON objects"),
        (b"OK\n1339518083.107412 [0 127.0.0.1:60866] \"DEL\" \"k\"\n", "MONITOR log"),
        (br"*2\r\n$3\r\nDEL\r\n$1\r\nk\r\n", "spelled out"),
        (b"127.0.0.1:7000> DEL k\n(integer) 1\n", "transcript"),
        (b"\x1f\x8b\x08\0\0\0", "gzip -dc"),
        (b"PK\x03\x04\x14\0", "a spreadsheet needs --command"),
        (&snapshot, "RDB snapshot"),
    ];
    for (contents, kind) in files {
        desk.write("f", contents);
        for flags in ["--check", "", "--skip-bad-lines"] {
            desk.run(&format!("run f {flags}"), 2).says(kind);
        }
    }
    assert_eq!(keys(&server), "k");
}

#[test]
fn one_error_on_many_lines_is_a_few_lines_and_a_count() {
    let (server, desk) = direct();
    server.run("SADD k x");
    desk.write("f", lines(57_000, |_| "INCR k".into()) + "GET");
    let ended = desk
        .run("run f", 1)
        .says("f:1: failed: WRONGTYPE")
        .says("57000 in all")
        .says("f:57001: failed");
    assert!(ended.stderr.lines().count() < 12, "{}", ended.stderr);
}
