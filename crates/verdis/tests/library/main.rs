//! The library against real servers. Verdicts are judged by what the server holds.

mod answers;
mod batches;
mod blocking;
mod cluster;
mod connections;
mod consumers;
mod cuts;
mod demotions;
mod explanations;
mod global_ids;
mod lasting;
mod once;
mod origins;
mod proof;
mod records;
mod refusals;
mod replays;
mod scripts;
mod sequences;
mod server_rules;
mod sessions;
mod sinks;
mod support;
mod transactions;
mod waits;
