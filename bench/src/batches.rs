//! Pipelines of INCRBY over 1,000 keys, whose replies are read as numbers.

use fred::prelude::KeysInterface;
use redis::{AsyncCommands, Cmd, Pipeline};
use testkit::{Cluster, Server};
use verdis::{Batch, Verdict};

use crate::clients::{self, Clients};
use crate::measure::Race;
use crate::sockets;

const KEYS: usize = 1000;

fn key(number: usize) -> String {
    format!("n:{}", number % KEYS)
}

fn increments(count: usize) -> Pipeline {
    let mut pipeline = redis::pipe();
    (0..count).for_each(|number| _ = pipeline.incr(key(number), 1));
    pipeline
}

fn counted(server: &Server, total: usize) {
    let values: Vec<Option<usize>> =
        server.try_query(redis::cmd("MGET").arg((0..KEYS).map(key).collect::<Vec<_>>())).unwrap();
    assert_eq!(values.into_iter().flatten().sum::<usize>(), total);
    server.run("FLUSHALL");
}

async fn send(client: &verdis::Client, pipeline: &Pipeline, times: usize) {
    for _ in 0..times {
        let values: Vec<i64> = client.run(pipeline).await.decode().unwrap();
        assert_eq!(values.len(), pipeline.len());
    }
}

fn pipelines<'a>(
    title: &'a str,
    clients: &'a Clients,
    pipeline: &'a Pipeline,
    times: usize,
) -> Race<'a> {
    Race::new(title, pipeline.len() * times)
        .enter("Verdis", move || clients.wait(send(&clients.verdis, pipeline, times)))
        .enter("redis-rs", move || {
            clients.wait(async {
                let mut connection = clients.redis_rs.clone();
                for _ in 0..times {
                    let values: Vec<i64> = pipeline.query_async(&mut connection).await.unwrap();
                    assert_eq!(values.len(), pipeline.len());
                }
            });
        })
}

async fn send_with_fred(client: &fred::prelude::Client, times: usize) {
    let keys: Vec<fred::types::Key> = (0..KEYS).map(|number| key(number).into()).collect();
    for _ in 0..times {
        let pipeline = client.pipeline();
        for key in &keys {
            pipeline.incr_by::<(), _>(key, 1).await.unwrap();
        }
        assert_eq!(pipeline.all::<Vec<i64>>().await.unwrap().len(), KEYS);
    }
}

pub fn thousands() {
    let server = Server::start();
    let (clients, pipeline, times) = (Clients::connect(&server.url()), increments(KEYS), 100);
    let (socket, bytes) = (sockets::connect(server.port()), pipeline.get_packed_pipeline());
    let mut blocking = clients::redis_rs(&server.url()).get_connection().unwrap();
    pipelines("Batches of 1,000 commands", &clients, &pipeline, times)
        .enter("redis-rs, blocking", || {
            (0..times).for_each(|_| _ = pipeline.query::<Vec<i64>>(&mut blocking).unwrap());
        })
        .enter("fred", || clients.wait(send_with_fred(&clients.fred, times)))
        .enter("the limit", || (0..times).for_each(|_| sockets::exchange(&socket, &bytes, KEYS)))
        .run(|| counted(&server, KEYS * times));
}

pub fn million() {
    let server = Server::start();
    let (clients, pipeline) = (Clients::connect(&server.url()), increments(1_000_000));
    let (socket, bytes) = (sockets::connect(server.port()), pipeline.get_packed_pipeline());
    let limit = || sockets::exchange(&socket, &bytes, pipeline.len());
    pipelines("One batch of 1 million commands", &clients, &pipeline, 1)
        .enter("the limit", limit)
        .run(|| counted(&server, pipeline.len()));

    let batch = Batch::from(&pipeline);
    let verdicts = || clients.wait(clients.verdis.run(&batch)).count(Verdict::Confirmed);
    Race::new("The same as the limit takes it: built before, and only counted", batch.len())
        .enter("Verdis", || assert_eq!(verdicts(), batch.len()))
        .enter("the limit", limit)
        .run(|| counted(&server, batch.len()));
}

pub fn with_latency() {
    let server = Server::start();
    let clients = Clients::connect(&sockets::slow_link(server.port()));
    for (title, count, times) in [
        ("Batches of 1,000 commands, 1 ms away", KEYS, 200),
        ("One batch of 1 million commands, 1 ms away", 1_000_000, 1),
    ] {
        pipelines(title, &clients, &increments(count), times)
            .run(|| counted(&server, count * times));
    }
}

fn from_tasks<F: Future<Output = ()> + Send + 'static>(
    clients: &Clients,
    task: impl Fn(String) -> F,
) {
    clients.wait(async {
        let tasks = (0..64).map(|number| tokio::spawn(task(key(number))));
        futures_util::future::try_join_all(tasks).await.unwrap();
    });
}

pub fn tasks() {
    const EACH: i64 = 1000;
    let server = Server::start();
    let clients = Clients::connect(&server.url());
    let verdis = |key: String| {
        let client = clients.verdis.clone();
        async move {
            for count in 1..=EACH {
                assert_eq!(client.run(Cmd::incr(&key, 1)).await.decode::<i64>().unwrap(), count);
            }
        }
    };
    let redis_rs = |key: String| {
        let mut connection = clients.redis_rs.clone();
        async move {
            for count in 1..=EACH {
                assert_eq!(connection.incr::<_, _, i64>(&key, 1).await.unwrap(), count);
            }
        }
    };
    let fred = |key: String| {
        let client = clients.fred.clone();
        async move {
            for count in 1..=EACH {
                assert_eq!(client.incr_by::<i64, _>(&key, 1).await.unwrap(), count);
            }
        }
    };
    // A label keeps a batch off the short cut for plain commands.
    let labelled = |key: String| {
        let client = clients.verdis.clone();
        async move {
            for count in 1..=EACH {
                let mut batch = Batch::new();
                batch.push(Cmd::incr(&key, 1)).label("");
                assert_eq!(client.run(batch).await.decode::<[i64; 1]>().unwrap(), [count]);
            }
        }
    };
    Race::new("64 tasks, one command at a time", 64 * EACH as usize)
        .enter("Verdis", || from_tasks(&clients, verdis))
        .enter("Verdis, without its short cut", || from_tasks(&clients, labelled))
        .enter("redis-rs", || from_tasks(&clients, redis_rs))
        .enter("fred", || from_tasks(&clients, fred))
        .run(|| counted(&server, 64 * EACH as usize));
}

/// The least that any script costs: it runs the commands, and neither checks nor keeps anything.
fn bare_script(server: &Server, numbers: std::ops::Range<usize>) -> Cmd {
    let source = "local call, replies = redis.call, {} \
        for n = 1, #KEYS do replies[n] = call(ARGV[3 * n - 2], ARGV[3 * n - 1], ARGV[3 * n]) end \
        return replies";
    let digest: String = server.try_query(redis::cmd("SCRIPT").arg("LOAD").arg(source)).unwrap();
    let keys: Vec<_> = numbers.map(key).collect();
    let mut call = redis::cmd("EVALSHA");
    call.arg(digest).arg(keys.len()).arg(&keys);
    keys.iter().for_each(|key| _ = call.arg("INCRBY").arg(key).arg(1));
    call
}

pub fn sessions() {
    let server = Server::start();
    let (clients, pipeline, times) = (Clients::connect(&server.url()), increments(KEYS), 100);
    let guarded = verdis::Client::builder(server.url()).exactly_once(true).build().unwrap();
    let mut calls = redis::pipe();
    for first in (0..KEYS).step_by(250) {
        calls.add_command(bare_script(&server, first..first + 250));
    }
    let repeat = async |calls: &Pipeline, times: usize| {
        for _ in 0..times {
            clients.verdis.run(calls).await.decode::<Vec<Vec<i64>>>().unwrap();
        }
    };
    Race::new("Batches of 1,000 commands in a session", KEYS * times)
        .enter("in a session", || clients.wait(send(&guarded, &pipeline, times)))
        .enter("plain", || clients.wait(send(&clients.verdis, &pipeline, times)))
        .enter("a bare script", || clients.wait(repeat(&calls, times)))
        .run(|| counted(&server, KEYS * times));
    server.run("CONFIG RESETSTAT");
    clients.wait(send(&guarded, &pipeline, times));
    counted(&server, KEYS * times);
    let stats = server.info("cmdstat_evalsha");
    let micros = stats.split(',').find_map(|field| field.strip_prefix("usec_per_call=")).unwrap();
    println!("  a call of 250 commands holds the server for {micros} microseconds");

    let count_up = |client: &verdis::Client, key: String, each: i64| {
        let client = client.clone();
        async move {
            for count in 1..=each {
                assert_eq!(client.run(Cmd::incr(&key, 1)).await.decode::<i64>().unwrap(), count);
            }
        }
    };
    Race::new("64 tasks in a session", 64_000)
        .enter("in a session", || from_tasks(&clients, |key| count_up(&guarded, key, 1000)))
        .enter("plain", || from_tasks(&clients, |key| count_up(&clients.verdis, key, 1000)))
        .run(|| counted(&server, 64_000));
    let mut call = redis::pipe();
    call.add_command(bare_script(&server, 0..1));
    Race::new("One write at a time in a session", 5000)
        .enter("in a session", || clients.wait(count_up(&guarded, key(0), 5000)))
        .enter("plain", || clients.wait(count_up(&clients.verdis, key(0), 5000)))
        .enter("a bare script", || clients.wait(repeat(&call, 5000)))
        .run(|| counted(&server, 5000));
}

pub fn costs() {
    let server = Server::start();
    let (clients, pipeline, times) = (Clients::connect(&server.url()), increments(KEYS), 50);
    let audited = verdis::Client::builder(server.url()).actor("bench").build().unwrap();
    let once = async || {
        for round in 0..times {
            let mut batch = Batch::new();
            for (number, command) in pipeline.cmd_iter().enumerate() {
                batch.push(command).once(format!("op-{round}-{number}"));
            }
            assert_eq!(clients.verdis.run(batch).await.decode::<Vec<i64>>().unwrap().len(), KEYS);
        }
    };
    Race::new("What receipts and the audit trail cost, in batches of 1,000", KEYS * times)
        .enter("plain", || clients.wait(send(&clients.verdis, &pipeline, times)))
        .enter("a once id per operation", || clients.wait(once()))
        .enter("audited", || clients.wait(send(&audited, &pipeline, times)))
        .run(|| counted(&server, KEYS * times));
}

pub fn cluster() {
    let (cluster, runtime, pipeline, times) =
        (Cluster::start(), clients::runtime(), increments(KEYS), 200);
    let verdis = runtime.block_on(verdis::Client::connect(cluster.url())).unwrap();
    let mut redis_rs =
        redis::cluster::ClusterClient::new([cluster.url()]).unwrap().get_connection().unwrap();
    let mut by_node = redis::cluster::cluster_pipe();
    pipeline.cmd_iter().for_each(|command| _ = by_node.add_command(command.clone()));
    Race::new("Batches of 1,000 commands on a Cluster of three", KEYS * times)
        .enter("Verdis", || runtime.block_on(send(&verdis, &pipeline, times)))
        .enter("redis-rs, blocking", || {
            (0..times).for_each(|_| _ = by_node.query::<Vec<i64>>(&mut redis_rs).unwrap());
        })
        .run(|| {
            assert!(
                (0..KEYS)
                    .all(|number| cluster.query::<usize>(&format!("GET {}", key(number))) == times)
            );
            cluster.nodes.iter().for_each(|node| node.run("FLUSHALL"));
        });
}
