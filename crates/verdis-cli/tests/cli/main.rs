//! The `verdis` command against real servers, as a user runs it.

mod archives;
mod blame;
mod consume;
mod contract;
mod demotions;
mod doctor;
mod drill;
mod failovers;
mod help;
mod jobs;
mod proxy;
mod releases;
mod replay;
mod run;
mod sinks;
mod stored;
mod support;
mod tables;
mod update;
