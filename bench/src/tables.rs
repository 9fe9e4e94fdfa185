//! `verdis run` on a table of corrections, each of which adds to one of 1,000 balances.

use std::fs::File;
use std::io::{BufWriter, Write};

use testkit::Server;

use crate::measure::Race;
use crate::programs::Desk;

const ROWS: usize = 1_000_000;
const USERS: usize = 1000;
const TEMPLATE: [&str; 2] = ["--command", "HINCRBY balance:{{user}} cents {{amount}}"];

fn write(desk: &Desk, name: &str, header: &str, rows: usize, row: fn(usize, usize) -> String) {
    let mut file = BufWriter::new(File::create(desk.path(name)).unwrap());
    file.write_all(header.as_bytes()).unwrap();
    (0..rows).for_each(|number| writeln!(file, "{}", row(number, number % USERS)).unwrap());
    file.into_inner().unwrap().sync_all().unwrap();
}

fn write_csv(desk: &Desk, rows: usize) {
    write(desk, "f.csv", "ref,user,amount\n", rows, |id, user| format!("fix-{id},user{user},25"));
}

fn loaded(server: &Server, desk: &Desk, rows: usize) {
    for user in 0..USERS {
        let cents: usize = server.query(&format!("HGET balance:user{user} cents"));
        assert_eq!(cents, rows / USERS * 25);
    }
    server.run("FLUSHALL ASYNC");
    desk.clear(&[]);
}

pub fn beside_text() {
    let server = Server::start();
    let desk = Desk::new(server.url());
    write_csv(&desk, ROWS);
    write(&desk, "f.jsonl", "", ROWS, |id, user| {
        format!(r#"{{"ref":"fix-{id}","user":"user{user}","amount":25}}"#)
    });
    write(&desk, "f.txt", "", ROWS, |_, user| format!("HINCRBY balance:user{user} cents 25"));
    let table = |name| desk.verdis(&[&["run", name][..], &TEMPLATE].concat());
    Race::new("1 million rows of a table", ROWS)
        .enter("CSV", || table("f.csv"))
        .enter("the same commands as text", || desk.verdis(&["run", "f.txt"]))
        .enter("JSON Lines", || table("f.jsonl"))
        .run(|| loaded(&server, &desk, ROWS));
}

/// One run each, since ten million receipts take minutes, and gigabytes on the server.
pub fn memory() {
    let server = Server::start();
    let desk = Desk::new(server.url());
    write_csv(&desk, 10 * ROWS);
    println!("\n10 million rows of CSV, each with an id");
    for (name, flags) in [("--id", &[][..]), ("--id --job", &["--job", "j"])] {
        let head = ["run", "f.csv", "--id", "{{ref}}"];
        let (seconds, megabytes) = desk.weigh(&[&head[..], &TEMPLATE, flags].concat());
        loaded(&server, &desk, 10 * ROWS);
        println!("  {name:<34}{seconds:>10.1} s {megabytes:>8.0} MB");
    }
}
