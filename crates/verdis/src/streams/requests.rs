//! Builds commands on one key.

use std::fmt::Display;

use crate::connection::Request;
use crate::streams::entry::StreamId;

pub(crate) type Word<'a> = &'a (dyn Display + Sync);

impl Request {
    /// `name` is all that comes before the key, such as `XINFO STREAM`.
    pub(crate) fn on_key(name: &str, key: &[u8], arguments: &[Word<'_>]) -> Self {
        Self::default().and(name, key, arguments)
    }

    /// Appends another command.
    pub(crate) fn and(mut self, name: &str, key: &[u8], arguments: &[Word<'_>]) -> Self {
        let arguments: Vec<_> = arguments.iter().map(ToString::to_string).collect();
        let head = name.split(' ').map(str::as_bytes).chain([key]);
        self.push(Vec::from_iter(head.chain(arguments.iter().map(String::as_bytes))));
        self
    }

    /// Appends an XRANGE for the first `count` entries in `after < id <= through`.
    pub(crate) fn and_range(
        self,
        key: &[u8],
        after: StreamId,
        through: StreamId,
        count: usize,
    ) -> Self {
        self.and("XRANGE", key, &[&after.next(), &through, &"COUNT", &count])
    }
}
