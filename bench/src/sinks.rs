//! The rate of each sink of `verdis replay --job`.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use testkit::{Postgres, Server};
use verdis::replay::sink::rusqlite;

use crate::measure::Race;
use crate::programs::Desk;
use crate::replays::{count_lines, fill};

const TABLE: &str = "CREATE TABLE t (event TEXT, amount INTEGER)";
const INSERT: &str = "INSERT INTO t VALUES (:event, :amount)";

static POSTS: AtomicUsize = AtomicUsize::new(0);

fn answer_posts(socket: TcpStream) {
    let (mut reader, mut line, mut body_len) = (BufReader::new(&socket), String::new(), 0);
    while reader.read_line(&mut line).is_ok_and(|len| len > 0) {
        if let Some(len) = line.strip_prefix("content-length:") {
            body_len = len.trim().parse().unwrap();
        } else if line == "\r\n" {
            reader.read_exact(&mut vec![0; body_len]).unwrap();
            POSTS.fetch_add(1, Ordering::Relaxed);
            (&socket).write_all(b"HTTP/1.1 204 No Content\r\n\r\n").unwrap();
        }
        line.clear();
    }
}

fn web_server() -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/", listener.local_addr().unwrap());
    thread::spawn(move || {
        for socket in listener.incoming().map(Result::unwrap) {
            thread::spawn(|| answer_posts(socket));
        }
    });
    url
}

pub fn rates() {
    let (server, postgres, web) = (Server::start(), Postgres::start(), web_server());
    fill(&server, "s", 200_000);
    let desk = Desk::new(server.url());
    let sqlite = rusqlite::Connection::open(desk.path("db")).unwrap();
    sqlite.execute_batch(&format!("PRAGMA journal_mode = WAL; {TABLE}")).unwrap();
    postgres.sql(TABLE);

    // `take` counts what has arrived, and removes it.
    let rate = |name: &str, entries: usize, flags: &[&str], take: &dyn Fn() -> usize| {
        let limit = entries.to_string();
        let arguments = [&["replay", "s", "--job", "j", "--limit", &limit], flags].concat();
        Race::new("A sink", entries).enter(name, || desk.verdis(&arguments)).run(|| {
            assert_eq!(take(), entries);
            desk.verdis(&["jobs", "j", "--forget"]);
            desk.clear(&["f"]);
        });
    };
    rate("--out --key-field", 200_000, &["--out", "f", "--key-field", "event"], &|| {
        count_lines(&desk, "f")
    });
    rate("--to-stream", 200_000, &["--to-stream", "copy"], &|| server.query("XTRIM copy MAXLEN 0"));
    rate("--sql, SQLite", 200_000, &["--db", "db", "--sql", INSERT], &|| {
        sqlite.execute("DELETE FROM t", []).unwrap()
    });
    rate("--sql, PostgreSQL", 50_000, &["--db", &postgres.url(), "--sql", INSERT], &|| {
        postgres.sql("DELETE FROM t").trim_start_matches("DELETE ").parse().unwrap()
    });
    let posts = || POSTS.swap(0, Ordering::Relaxed);
    rate("--post", 10_000, &["--post", &web], &posts);
    rate("--post --concurrency 16", 10_000, &["--post", &web, "--concurrency", "16"], &posts);
    rate("--exec", 500, &["--exec", "cat >> f"], &|| count_lines(&desk, "f"));
}
