//! The library against real servers. Verdicts are judged by what the server holds.

mod batches;
mod cluster;
mod connections;
mod cuts;
mod explanations;
mod once;
mod proof;
mod records;
mod sequences;
mod support;
mod transactions;
