//! What each client does when 1,000 INCRs all run and the connection is cut after 400 replies.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use fred::prelude::{KeysInterface, ReconnectPolicy};
use testkit::Server;
use verdis::drill::{Drill, Fault};
use verdis::{Batch, Verdict};

use crate::programs::{self, Desk};
use crate::{clients, files};

fn keys() -> impl Iterator<Item = String> {
    (0..1000).map(|number| format!("n:{number}"))
}

/// `send` gets the proxy, and returns what the caller is told.
fn row(name: &str, send: impl AsyncFnOnce(&Drill) -> String) {
    let (server, runtime) = (Server::start(), tokio::runtime::Runtime::new().unwrap());
    let told = runtime.block_on(async {
        let drill =
            Drill::start(&verdis::Client::connect(server.url()).await.unwrap()).await.unwrap();
        drill.inject(Fault::lose_reply("INCR").after(400));
        let told = send(&drill).await;
        drill.settle().await;
        assert_eq!(drill.fired(), 1);
        told
    });
    let counts: Vec<_> = keys().map(|key| server.number(&key)).collect();
    let times = |times| counts.iter().filter(|&&count| count == times).count();
    println!(
        "  {name:<26}never {:>4}, once {:>4}, twice {:>4}; told: {told}",
        times(0),
        times(1),
        times(2)
    );
}

fn printed(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    format!("{:?}, {}", text.trim(), output.status)
}

#[derive(Clone, Copy, PartialEq)]
enum Guard {
    None,
    Session,
    Ids,
}

async fn with_verdis(drill: &Drill, guard: Guard) -> String {
    let mut batch = Batch::new();
    for key in keys() {
        let queued = batch.push(redis::Cmd::incr(&key, 1));
        if guard == Guard::Ids {
            queued.once(key);
        }
    }
    let builder = verdis::Client::builder(drill.url()).exactly_once(guard == Guard::Session);
    let report = builder.connect().await.unwrap().run(batch).await;
    let count = |verdict| format!("{} {verdict}", report.count(verdict));
    [Verdict::Confirmed, Verdict::Unknown, Verdict::NotRun].map(count).join(", ")
}

fn with_python(url: &str, options: &[&str]) -> String {
    printed(programs::python("increment.py").arg(url).args(options))
}

fn through_proxy(drill: &Drill) -> String {
    let desk = Desk::new(drill.url());
    let mut command = desk.command(&["proxy", "--listen", "127.0.0.1:0"]);
    let mut proxy = command.stderr(Stdio::piped()).spawn().unwrap();
    let mut log = BufReader::new(proxy.stderr.take().unwrap()).lines().map(Result::unwrap);
    let ready = log.find(|line| line.contains("listening on ")).unwrap();
    let address = ready.split([' ', ',']).find(|word| word.starts_with("127.0.0.1:")).unwrap();
    let told = with_python(&format!("redis://{address}"), &[]);
    proxy.kill().unwrap();
    proxy.wait().unwrap();
    told
}

pub fn table() {
    println!("\n1,000 INCRs, cut after 400 replies");
    row("Verdis", async |drill| with_verdis(drill, Guard::None).await);
    row("Verdis in a session", async |drill| with_verdis(drill, Guard::Session).await);
    row("Verdis with once", async |drill| with_verdis(drill, Guard::Ids).await);
    row("verdis.Redis", async |drill| with_python(&drill.url(), &["verdis"]));
    row("redis-py behind the proxy", async |drill| through_proxy(drill));
    row("redis-py", async |drill| with_python(&drill.url(), &[]));
    row("redis-py with from_url", async |drill| with_python(&drill.url(), &["redis", "from_url"]));
    row("fred with reconnects", async |drill| {
        let pipeline =
            clients::fred(&drill.url(), Some(ReconnectPolicy::default())).await.pipeline();
        for key in keys() {
            pipeline.incr::<(), _>(key).await.unwrap();
        }
        format!("{:?}", pipeline.all::<Vec<i64>>().await.map(|replies| replies.len()))
    });
    row("redis-rs", async |drill| {
        let mut connection =
            clients::redis_rs(&drill.url()).get_multiplexed_async_connection().await.unwrap();
        let mut pipeline = redis::pipe();
        keys().for_each(|key| _ = pipeline.incr(key, 1));
        format!(
            "{:?}",
            pipeline.query_async::<Vec<i64>>(&mut connection).await.map(|replies| replies.len())
        )
    });
    row("redis-cli --pipe", async |drill| {
        let desk = Desk::new(drill.url());
        std::fs::write(
            desk.path("f"),
            keys().map(|key| format!("INCR {key}\n")).collect::<String>(),
        )
        .unwrap();
        printed(&mut files::pipe(drill.address().port(), File::open(desk.path("f")).unwrap()))
    });
}
