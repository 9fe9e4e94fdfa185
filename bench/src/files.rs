//! `verdis run` on equal parts of SET, INCR, HSET, RPUSH and SADD.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::process::Command;

use testkit::{Cluster, Server};

use crate::measure::Race;
use crate::programs::{self, Desk};

const LINES: usize = 1_000_000;

/// The keys repeat, so that the server's own time per line does not grow with the file.
fn line(number: usize) -> String {
    let (turn, key) = (number / 5 % 200_000, number / 5 % 1000);
    match number % 5 {
        0 => format!("SET user:{turn} value-{number}"),
        1 => format!("INCR counter:{key}"),
        2 => format!("HSET hash:{key} field{} {number}", turn / 1000),
        3 => format!("RPUSH list:{key} item-{number}"),
        _ => format!("SADD set:{key} member{}", turn / 1000),
    }
}

fn write(desk: &Desk, name: &str, lines: usize, encode: fn(String) -> Vec<u8>) {
    let mut file = BufWriter::new(File::create(desk.path(name)).unwrap());
    (0..lines).for_each(|number| file.write_all(&encode(line(number))).unwrap());
    file.into_inner().unwrap().sync_all().unwrap();
}

fn as_text(line: String) -> Vec<u8> {
    (line + "\n").into_bytes()
}

fn loaded(server: &Server, desk: &Desk, lines: usize) {
    let each = (lines / 5000) as i64;
    assert_eq!((server.number("counter:999"), server.query("LLEN list:999")), (each, each));
    server.run("FLUSHALL");
    desk.clear(&[]);
}

pub fn pipe(server_port: u16, file: File) -> Command {
    let mut command = Command::new(programs::program("VERDIS_BENCH_REDIS_CLI"));
    command.args(["-p", &server_port.to_string(), "--pipe"]).stdin(file);
    command
}

pub fn run() {
    let server = Server::start();
    let desk = Desk::new(server.url());
    write(&desk, "f.txt", LINES, as_text);
    write(&desk, "f.resp", LINES, |line| testkit::cmd(&line).get_packed_command());
    for (title, name) in
        [("1 million lines as text", "f.txt"), ("1 million lines as RESP", "f.resp")]
    {
        Race::new(title, LINES)
            .enter("verdis run", || desk.verdis(&["run", name]))
            .enter("redis-cli --pipe", || {
                programs::succeed(&mut pipe(server.port(), File::open(desk.path(name)).unwrap()));
            })
            .run(|| loaded(&server, &desk, LINES));
    }
    Race::new("1 million lines as a job", LINES)
        .enter("--job", || desk.verdis(&["run", "f.txt", "--job", "j"]))
        .enter("plain", || desk.verdis(&["run", "f.txt"]))
        .enter("--report", || desk.verdis(&["run", "f.txt", "--report", "r"]))
        .run(|| loaded(&server, &desk, LINES));
}

/// Each line has a key of its own, so a chunk of lines touches about as many slots.
pub fn on_cluster() {
    const LINES: usize = 300_000;
    let cluster = Cluster::start();
    let desk = Desk::new(cluster.url());
    let lines: String = (0..LINES).map(|number| format!("INCR key:{number}\n")).collect();
    std::fs::write(desk.path("f.txt"), lines).unwrap();
    Race::new("300,000 lines on all slots of a Cluster of three", LINES)
        .enter("--job", || desk.verdis(&["run", "f.txt", "--job", "j"]))
        .enter("plain", || desk.verdis(&["run", "f.txt"]))
        .run(|| {
            assert_eq!(
                cluster.nodes.iter().map(|node| node.calls("incr")).sum::<u64>(),
                LINES as u64
            );
            for node in &cluster.nodes {
                node.run("FLUSHALL");
                node.run("CONFIG RESETSTAT");
            }
            desk.clear(&[]);
        });
}

pub fn scale() {
    let server = Server::start();
    let desk = Desk::new(server.url());
    for lines in [LINES, 10 * LINES] {
        write(&desk, &lines.to_string(), lines, as_text);
    }
    for flags in [&[][..], &["--job", "j"]] {
        programs::growth(&format!("verdis run {}", flags.join(" ")), |lines| {
            let weight = desk.weigh(&[&["run", &lines.to_string()], flags].concat());
            loaded(&server, &desk, lines);
            weight
        });
    }
}
