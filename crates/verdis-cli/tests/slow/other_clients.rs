//! `drill`, `blame` and the audit trail under redis-py and ioredis.

mod twemproxy;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};
use testkit::{Server, wait_until};

use crate::support::direct;

fn in_project(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(path)
}

fn tool(name: &str) -> PathBuf {
    let path = in_project(".tools/clients").join(name);
    assert!(path.exists(), "this test needs {name}; run scripts/test --matrix, which installs it");
    path
}

fn application(name: &str) -> PathBuf {
    in_project("crates/verdis-cli/tests/slow/clients").join(name)
}

fn python(program: &mut Command) -> String {
    let output = program.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// The server afterwards, and the kinds of the likely findings.
fn drill(fault: &str, program: &str, code: i32) -> (Server, Vec<Value>) {
    let (server, desk) = direct();
    desk.run(&format!("drill --fault {fault} --summary s -- {program}"), code);
    let findings = desk.json("s")["findings"].as_array().unwrap().clone();
    assert!(findings.iter().all(|finding| finding["certainty"] == "likely"), "{findings:?}");
    (server, findings.iter().map(|finding| finding["kind"].clone()).collect())
}

fn redis_py(arguments: &str) -> String {
    format!("{:?} {:?} {arguments}", tool("bin/python"), application("retries.py"))
}

#[test]
fn drill_catches_redis_py_resending_and_clears_it_without_retries() {
    let (server, kinds) = drill("lose-reply:INCR:400", &redis_py("pipeline default"), 1);
    assert_eq!((kinds, server.number("n:0")), (vec![json!("resent")], 2));
    let (server, kinds) = drill("lose-reply:INCR:400", &redis_py("pipeline careful"), 0);
    assert_eq!((kinds, server.number("n:0")), (vec![], 1));
}

#[test]
fn drill_catches_redis_py_applying_a_transaction_twice() {
    let (server, kinds) = drill("lose-reply:EXEC", &redis_py("transaction default"), 1);
    assert_eq!((kinds, server.number("n")), (vec![json!("resent")], 2));
}

#[test]
fn drill_catches_ioredis_losing_its_watch() {
    let (node, modules) = (tool("bin/node"), tool("node/node_modules"));
    let program = format!("env NODE_PATH={modules:?} {node:?} {:?}", application("lost_watch.mjs"));
    let (server, kinds) = drill("cut-before:GET", &program, 1);
    assert_eq!((kinds, server.number("n")), (vec![json!("lost_watch")], 1));
}

#[test]
fn blame_accounts_for_every_abort_and_names_only_true_writers() {
    let (server, desk) = direct();
    let running = desk.spawn("blame --for 10m --json --enable-events");
    wait_until("it is watching", || desk.read("stderr").contains("watching"));
    let printed =
        python(Command::new(tool("bin/python")).arg(application("contend.py")).arg(server.url()));
    let mut aborts: BTreeMap<String, u64> = serde_json::from_str(&printed).unwrap();
    aborts.retain(|_, count| *count > 0);
    running.signal("INT");
    assert_eq!(running.wait(), Some(0), "{}", desk.read("stderr"));

    let mut blamed = BTreeMap::new();
    for row in desk.rows("stdout") {
        let text = |pointer| row.pointer(pointer).and_then(Value::as_str).unwrap_or_default();
        *blamed.entry(text("/victim/name").to_owned()).or_default() += 1;
        assert!(text("/certainty") == "confirmed" || text("/cause") == "unattributed", "{row}");
        let is_true = match (text("/cause"), text("/key"), text("/writer/name")) {
            ("expired" | "unattributed", key, _) => key == "brief",
            ("write", "a", "setter")
            | ("write", "b", "scripter")
            | ("write", "brief", "expirer") => true,
            ("write", "a" | "b" | "c", name) => {
                name.starts_with("tx") && name != text("/victim/name")
            }
            _ => false,
        };
        assert!(is_true, "{row}");
    }
    assert!(!aborts.is_empty());
    assert_eq!(blamed, aborts);
}

#[test]
fn the_manuals_python_writes_a_record_that_explains_a_conflict() {
    let (server, desk) = direct();
    let manual = std::fs::read_to_string(in_project("docs/transactions.md")).unwrap();
    let snippet = manual.split("```python\n").nth(1).unwrap().split("```").next().unwrap();
    let setup = format!("import redis\nclient = redis.Redis.from_url({:?})\n", server.url());
    desk.write("writer.py", setup + snippet);
    let interrupt = format!("sh -c '\"$0\" writer.py; echo mine' {:?}", tool("bin/python"));
    desk.run(
        &format!("update verdis-demo:config --create --attempts 1 --summary s -- {interrupt}"),
        6,
    );
    let writer = &desk.json("s")["conflicts"][0]["writers"][0];
    assert_eq!(
        ["actor", "op", "command"].map(|field| writer[field].as_str().unwrap()),
        ["billing", "change-17", "SET"]
    );
}
