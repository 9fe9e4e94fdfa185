//! Tables as people have them: with empty cells, without a header, as a JSON array, and with lists.

use std::collections::BTreeMap;

use testkit::Server;

use crate::support::direct;

fn hash(server: &Server, key: &str) -> String {
    let fields: BTreeMap<String, String> = server.query(&format!("HGETALL {key}"));
    Vec::from_iter(fields.iter().map(|(name, value)| format!("{name}={value}"))).join(" ")
}

fn list(server: &Server, key: &str) -> Vec<String> {
    server.query(&format!("LRANGE {key} 0 -1"))
}

#[test]
fn an_empty_cell_is_sent_as_empty_and_counted() {
    let (server, desk) = direct();
    desk.write("f.csv", "id,a,b\n1,,x\n2,\"\", \n");
    desk.write("f.jsonl", "{\"id\":1,\"a\":null,\"b\":\"x\"}\n{\"id\":2,\"a\":\"\",\"b\":\" \"}");
    for file in ["f.csv", "f.jsonl"] {
        server.run("FLUSHDB");
        let line = format!("run {file} --command 'HSET u:{{{{id}}}} a {{{{a}}}} b {{{{b}}}}'");
        desk.run(&format!("{line} --check"), 0).says("3 empty cells");
        desk.run(&line, 0);
        assert_eq!([hash(&server, "u:1"), hash(&server, "u:2")], ["a= b=x", "a= b= "]);
    }
    desk.write("g.jsonl", "{\"o\": {\"a\": [null]}}\n{\"o\": {\"a\": null}}\n{\"o\": null}");
    desk.run("run g.jsonl --command 'RPUSH l {{o.a.0}}'", 0);
    desk.run("run g.jsonl --command 'RPUSH l {{o.b}}'", 2).says("g.jsonl:1: `o.b` is missing");
    assert_eq!(list(&server, "l"), [""; 3]);
}

#[test]
fn an_empty_cell_is_bad_in_a_key_an_id_or_a_number() {
    let (server, desk) = direct();
    desk.write("f.csv", "a,b,unit\n1,,EX\n");
    for flags in [
        "--command 'SET k:{{b}} {{a}}'",
        "--command 'MSET k {{a}} {{b}} v'",
        "--command 'SUNIONSTORE k s:{{a}} s:{{b}}'",
        "--command 'SET k {{a}}' --id 'x{{b}}' --once",
        "--command 'SET k {{a}}' --command 'EXPIRE k {{b}}'",
        "--command 'INCRBY k {{a}}{{b}}'",
        "--command 'SET k v {{unit}} {{b}}'",
        "--command 'GEOADD k {{a}} {{b}} m'",
    ] {
        desk.run(&format!("run f.csv {flags}"), 2).says("f.csv:2: `b` is empty");
    }
    assert_eq!(server.query::<i64>("DBSIZE"), 0);
}

#[test]
fn a_table_without_a_header_loads_only_when_that_is_said() {
    let (server, desk) = direct();
    let line = "run f --command 'RPUSH l {{2}} {{1}}'";
    for file in [
        "1,2\n3,4\n1,2\n",
        "\u{feff}1;2\r\n\r\n3;4\r\n1;2",
        "1\t2\ta,b\n3\t4\tc,d\n1\t2\te,f\n",
        "sep=;\r\n1;2\r\n3;4\r\n1;2",
        "[[1, 2], [3, 4], [1, 2]]",
    ] {
        desk.write("f", file);
        desk.run(line, 2);
        assert_eq!(server.query::<i64>("DBSIZE"), 0);
        desk.run(&format!("{line} --no-header"), 0);
        assert_eq!(list(&server, "l"), ["2", "1", "4", "3", "2", "1"]);
        server.run("DEL l");
    }
    for file in ["1,2\n3,4\n", "5,6\n2,1\n", "ann,bob\n"] {
        desk.write("f", file);
        desk.run(line, 2).says("--no-header");
    }
    desk.write("f", "id,2026\nann,5\n");
    desk.run("run f --command 'INCRBY year {{2026}}'", 0);
    assert_eq!((server.number("year"), server.query("DBSIZE")), (5, 1));
}

#[test]
fn without_a_header_nothing_is_guessed_in_silence() {
    let (server, desk) = direct();
    let line = "run f --command 'SET {{1}} {{2}}' --no-header";
    desk.write("f", "ann,1,000\nbob,2\ncy,3\n");
    desk.run(&format!("{line} --failed-out o"), 2).says("f:1: the row has more cells");
    assert_eq!(desk.read("o"), "ann,1,000\n");
    desk.run("run f --command 'SET {{1}} {{3}}' --no-header", 2).says("no column `3`");
    desk.run("run f --command 'SET {{1}} {{n}}' --no-header", 2).says("no column is called `n`");
    desk.write("f", "ann, 1\nbob, 2\n");
    desk.run(line, 2).says("starts with a space");
    desk.write("f", "ann;1,5\nbob;2,5\n");
    desk.run(line, 2).says("--separator");
    assert_eq!(server.query::<i64>("DBSIZE"), 0);
    desk.run(&format!("{line} --separator ';' --job j --once"), 0);
    desk.run(&format!("{line} --separator , --job j --once"), 2);
    assert_eq!(server.query::<String>("GET ann"), "1,5");
}

#[test]
fn a_json_array_loads_however_it_is_laid_out() {
    let (server, desk) = direct();
    let rows = [r#"{"a": "],\"{\\", "b": 1.50}"#, r#"{"b": [1, {"c": 2}], "a": "é"}"#];
    for (name, file) in [
        ("f.json", format!("[{}]", rows.join(","))),
        ("f.txt", format!("\u{feff}[\r\n  {}\r\n]\r\n", rows.join(",\r\n  "))),
        ("pages.json", format!("[{}]\n[]\n[{}]\n", rows[0], rows[1])),
    ] {
        desk.write(name, file);
        desk.run(&format!("run {name} --command 'RPUSH l {{{{a}}}} {{{{b}}}}'"), 0);
        assert_eq!(list(&server, "l"), [r#"],"{\"#, "1.50", "é", r#"[1, {"c": 2}]"#]);
        server.run("DEL l");
    }
}

#[test]
fn the_bad_elements_of_an_array_are_an_array_that_can_be_mended() {
    let (server, desk) = direct();
    let row =
        |n: usize| format!(r#"{{"id":{n},"n":{}}}"#, if n % 10_000 == 1 { "1.5" } else { "1" });
    desk.write("f.json", format!("[{}]", Vec::from_iter((0..20_000).map(row)).join(",")));
    let flags = "--command 'INCRBY sum {{n}}' --once";
    desk.run(&format!("run f.json {flags} --job a --skip-bad-lines --failed-out o.json"), 1)
        .says("f.json:2: `n` gives")
        .says("f.json:10002: `n` gives");
    assert_eq!(desk.json("o.json").as_array().unwrap().len(), 2);
    desk.write("o.json", desk.read("o.json").replace("1.5", "1"));
    desk.run(&format!("run o.json {flags} --job b"), 0);
    assert_eq!(server.number("sum"), 20_000);
}

#[test]
fn a_star_stands_for_the_names_and_values_of_a_row() {
    let (server, desk) = direct();
    desk.write("f.csv", "Users;;;\nid;first name;note;\n7;Ann Lee;;\n");
    desk.write("f.json", r#"[{"id": 7, "first name": "Ann Lee", "note": null}]"#);
    for file in ["f.csv", "f.json"] {
        for key in ["u:{{id}}", "u:7"] {
            desk.run(&format!("run {file} --command 'HSET {key} {{{{*}}}}'"), 0);
            assert_eq!(hash(&server, "u:7"), "first name=Ann Lee id=7 note=");
            server.run("DEL u:7");
        }
    }
    for (file, command, cause) in [
        ("id,a,A\n1,2,3\n", "HSET u:{{id}} {{*}}", "is repeated"),
        (r#"{"id":1,"a":1,"a":2}"#, "HSET u:{{id}} {{*}}", "`a` twice"),
        (",id\n0,1\n", "HSET u:{{id}} {{*}}", "column 1, which has no name"),
        ("ann,2\nbob,3\n", "XADD s * {{*}}", "--no-header"),
        ("id\n1\n", "HSET u x{{*}}", "apart from other text"),
        ("id\n1\n", "HSET {{*}} a b", "one key there"),
    ] {
        desk.write("f", file);
        desk.run(&format!("run f --command '{command}'"), 2).says(cause);
    }
    assert_eq!(server.query::<i64>("DBSIZE"), 0);
}

#[test]
fn a_star_after_a_path_stands_for_the_members_of_an_array() {
    let (server, desk) = direct();
    let flags = "--command 'INCR n:{{id}}' --command 'RPUSH tags:{{id}} {{tags.*}}' --once";
    desk.write("f.csv", "id,tags\n1,\"[\"\"a b\"\",1.50,null]\"\n2,[]\n3,\n");
    desk.write(
        "f.json",
        r#"[{"id":1,"tags":["a b",1.50,null]},{"id":2,"tags":[]},{"id":3,"tags":null}]"#,
    );
    for source in ["f.csv --job j", "f.json --id '{{id}}'"] {
        server.run("FLUSHDB");
        for _ in 0..2 {
            desk.run(&format!("run {source} {flags}"), 0).says("2 commands left out");
        }
        assert_eq!(list(&server, "tags:1"), ["a b", "1.50", ""]);
        assert_eq!(server.query::<Vec<i64>>("MGET n:1 n:2 n:3"), [1, 1, 1]);
    }
    server.run("FLUSHDB");
    desk.write("g", r#"{"o": {"tags": ["x", "y", ""], "at": {"a": 1}}, "text": "a,b"}"#);
    for (command, cause) in [
        ("SADD k {{text.*}}", "needs a JSON array"),
        ("HSET k {{o.tags.*}}", "sets of 2"),
        ("ZADD k {{o.tags.*}} m", "gives \"x\""),
        ("DEL {{o.tags.*}}", "is empty"),
    ] {
        desk.run(&format!("run g --command 'INCR n' --command '{command}'"), 2).says(cause);
    }
    desk.run("run g --command 'HSET k {{o.at.*}}'", 0);
    assert_eq!((hash(&server, "k").as_str(), server.query("DBSIZE")), ("a=1", 1));
}
