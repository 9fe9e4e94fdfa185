//! What a connection is for. Connections are shared only between users with the same purpose.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Purpose {
    pub(crate) database: i64,
    pub(crate) traffic: Traffic,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Traffic {
    Commands,
    /// A transaction that gets pushes, and so needs RESP3 whatever the settings say.
    Tracked,
    /// A replay's pages. A larger reply ends the connection.
    Pages {
        max_bytes: usize,
    },
    /// A sink's writes, whose waits for replicas must not hold up other commands.
    Sink,
}

impl Purpose {
    pub(crate) fn database(database: i64) -> Self {
        Self { database, traffic: Traffic::Commands }
    }

    pub(crate) fn transaction(database: i64, tracking: bool) -> Self {
        Self { database, traffic: if tracking { Traffic::Tracked } else { Traffic::Commands } }
    }

    pub(crate) fn pages(database: i64, max_bytes: usize) -> Self {
        Self { database, traffic: Traffic::Pages { max_bytes } }
    }

    pub(crate) fn sink(database: i64) -> Self {
        Self { database, traffic: Traffic::Sink }
    }
}
