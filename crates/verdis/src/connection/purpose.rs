//! What a connection is for. Connections are shared only between users with the same purpose.

/// The state that a connection is opened with, and keeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Purpose {
    pub(crate) database: i64,
    /// It needs pushes, and so RESP3 whatever the settings say.
    pub(crate) tracking: bool,
    /// It carries a replay's pages, apart from other traffic, and takes no larger reply than this.
    pub(crate) page_bytes: Option<usize>,
}

impl Purpose {
    pub(crate) fn database(database: i64) -> Self {
        Self { database, tracking: false, page_bytes: None }
    }

    /// For a transaction. With `tracking` it gets pushes, and so RESP3 whatever the settings say.
    #[allow(dead_code)]
    pub(crate) fn transaction(database: i64, tracking: bool) -> Self {
        Self { tracking, ..Self::database(database) }
    }

    /// For reading a replay's pages. A reply above `max_bytes` ends the connection.
    #[allow(dead_code)]
    pub(crate) fn pages(database: i64, max_bytes: usize) -> Self {
        Self { page_bytes: Some(max_bytes), ..Self::database(database) }
    }

    /// For a sink's writes, which must not hold up the client's other commands.
    #[allow(dead_code)]
    pub(crate) fn sink(database: i64) -> Self {
        Self::pages(database, usize::MAX - 1)
    }
}
