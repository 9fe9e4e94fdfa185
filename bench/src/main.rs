//! Verdis beside its peers, in interleaved rounds, with every result checked against the server.

mod batches;
mod clients;
mod consumers;
mod cuts;
mod files;
mod measure;
mod payloads;
mod programs;
mod replays;
mod sinks;
mod sockets;
mod streams;
mod tables;
mod transactions;

const WORKS: [(&str, fn()); 22] = [
    ("batches", batches::thousands),
    ("million", batches::million),
    ("tasks", batches::tasks),
    ("sessions", batches::sessions),
    ("costs", batches::costs),
    ("cluster", batches::cluster),
    ("transactions", transactions::uncontended),
    ("run", files::run),
    ("cluster-job", files::on_cluster),
    ("table", tables::beside_text),
    ("table-memory", tables::memory),
    ("replay", replays::to_closure),
    ("out", replays::to_file),
    ("sinks", sinks::rates),
    ("merged", streams::merged),
    ("filters", payloads::filters),
    ("follow", streams::follow),
    ("consume", consumers::into_redis),
    ("streams-scale", streams_scale),
    ("latency", latency),
    ("scale", scale),
    ("cut", cuts::table),
];

fn latency() {
    batches::with_latency();
    replays::with_latency();
}

fn scale() {
    files::scale();
    replays::scale();
}

fn streams_scale() {
    streams::scale();
    consumers::scale();
}

fn main() {
    let asked: Vec<String> = std::env::args().skip(1).collect();
    if asked.first().is_some_and(|first| first == programs::PEAK_FLAG) {
        return programs::print_peak(&asked[1..]);
    }
    let names = WORKS.map(|(name, _)| name);
    if let Some(unknown) = asked.iter().find(|name| !names.contains(&name.as_str())) {
        eprintln!("{unknown} is none of: {}", names.join(" "));
        std::process::exit(2);
    }
    for (name, work) in WORKS {
        if asked.is_empty() || asked.iter().any(|asked| asked == name) {
            work();
        }
    }
}
