//! The engine's way to one node: a connection, and the segments on it.

use std::sync::Arc;

use super::draft::Draft;
use super::work::Task;
use crate::connection::{Connection, Pending, Purpose, Window};
use crate::topology::{Lease, Node};
use crate::verdict::Error;

/// What all the lanes' connections are like. It changes only while nothing is in flight.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Style {
    pub(super) database: i64,
    /// Blocking commands and waits must not stall other tasks.
    pub(super) is_leased: bool,
}

enum Held {
    Shared(Arc<Connection>),
    Leased(Lease),
}

pub(super) struct Lane {
    pub(super) node: Arc<Node>,
    held: Option<Held>,
    /// Why there is no connection, until the next round.
    pub(super) failure: Option<Error>,
    /// What is drafted or in flight.
    pub(super) used: Window,
    pub(super) draft: Draft,
    /// The last work that was drafted here, and the last of which a command is known to have left.
    pub(super) drafted: Option<u64>,
    pub(super) carried: Option<u64>,
    /// The work for which the connection was last found open.
    checked: Option<u64>,
    pub(super) fell_short: bool,
}

pub(super) struct Flight {
    pub(super) pending: Pending,
    pub(super) manifest: Manifest,
}

/// What a segment holds.
pub(super) struct Manifest {
    pub(super) lane: usize,
    pub(super) work: u64,
    pub(super) tasks: Vec<Task>,
    pub(super) load: Window,
    /// Commands before the wait for durability.
    pub(super) commands: usize,
}

impl Lane {
    pub(super) fn new(node: Arc<Node>) -> Self {
        Self {
            node,
            held: None,
            failure: None,
            used: Window::EMPTY,
            draft: Draft::default(),
            drafted: None,
            carried: None,
            checked: None,
            fell_short: false,
        }
    }

    pub(super) fn connection(&self) -> Option<&Arc<Connection>> {
        self.held.as_ref().map(|held| match held {
            Held::Shared(connection) => connection,
            Held::Leased(lease) => &lease.connection,
        })
    }

    pub(super) fn is_sound(&self) -> bool {
        self.failure.is_none() && self.connection().is_some_and(|connection| connection.is_usable())
    }

    /// Replaces a closed connection between batches, and never inside one.
    pub(super) fn check_for(&mut self, work: u64, style: Style) {
        if self.checked.replace(work) == Some(work) || self.used.commands > 0 || self.is_sound() {
            return;
        }
        let shared = (!style.is_leased).then(|| self.node.open_shared(style.database));
        self.held = shared.flatten().map(Held::Shared);
    }

    pub(super) async fn connect(&mut self, style: Style) -> Result<(), Error> {
        self.held = Some(if style.is_leased {
            Held::Leased(self.node.lease(Purpose::database(style.database)).await?)
        } else {
            Held::Shared(self.node.shared(style.database).await?)
        });
        Ok(())
    }

    /// Nothing may be in flight.
    pub(super) fn close(self) {
        if let Some(Held::Leased(lease)) = self.held {
            lease.release();
        }
    }
}
