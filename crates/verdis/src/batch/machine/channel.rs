//! The machine's way to one node, and the segments on it.

use super::open_batch::Task;
use super::port::Connected;
use super::segment::SegmentBuilder;
use crate::connection::Window;
use crate::verdict::Error;

pub(super) struct Channel<N> {
    pub(super) node: N,
    /// What the driver last said of its connection, and the batch for which it was asked.
    pub(super) connection: Option<Result<Connected, Error>>,
    pub(super) asked_for: Option<u64>,
    /// What is in `segment` or in flight.
    pub(super) used: Window,
    pub(super) segment: SegmentBuilder<N>,
    /// The last batch that had a task here, and the last of which a command is known to have left.
    pub(super) last_batch: Option<u64>,
    pub(super) last_carried: Option<u64>,
    /// The last wait for durability fell short.
    pub(super) fell_short: bool,
}

/// A segment that has been sent and not yet delivered.
pub(super) struct Flight<N> {
    pub(super) channel: usize,
    pub(super) batch: u64,
    pub(super) tasks: Vec<Task<N>>,
    pub(super) load: Window,
    /// Commands before the wait for durability.
    pub(super) commands: usize,
}

impl<N> Channel<N> {
    pub(super) fn new(node: N) -> Self {
        Self {
            node,
            connection: None,
            asked_for: None,
            used: Window::EMPTY,
            segment: SegmentBuilder::new(),
            last_batch: None,
            last_carried: None,
            fell_short: false,
        }
    }
}
