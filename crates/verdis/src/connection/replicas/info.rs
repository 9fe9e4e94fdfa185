//! What `INFO replication` says of a master's replicas.

use crate::connection::info_field;

/// A replica reports its offset once a second, and the server rounds the time since then to seconds.
const MAX_SILENT_SECONDS: u64 = 1;

#[derive(Debug, Default)]
pub(super) struct Replication {
    pub(super) id: String,
    pub(super) is_replica: bool,
    pub(super) offset: u64,
    /// For each replica that has its first copy of the data: its offset, if it still reports that.
    replicas: Vec<Option<u64>>,
}

impl Replication {
    pub(super) fn parse(info: &str) -> Self {
        let field = |name| info_field(info, name).unwrap_or_default();
        // A replica's own replicas are never waited for.
        let lines = info.lines().filter(|_| field("role") == "master");
        let replicas = lines.filter(|line| line.starts_with("slave")).filter_map(|line| {
            let part = |name| line.split([':', ',']).find_map(|part| part.strip_prefix(name));
            let number = |name| part(name).and_then(|text| text.parse::<u64>().ok());
            let is_alive = number("lag=").is_some_and(|lag| lag <= MAX_SILENT_SECONDS);
            (part("state=")? == "online").then(|| number("offset=").filter(|_| is_alive))
        });
        Self {
            id: [field("role"), field("master_replid")].concat(),
            is_replica: field("role") == "slave",
            offset: field("master_repl_offset").parse().unwrap_or(0),
            replicas: replicas.collect(),
        }
    }

    pub(super) fn online(&self) -> u32 {
        self.count(|_| true)
    }

    pub(super) fn alive(&self) -> u32 {
        self.at_offset(0)
    }

    pub(super) fn at_offset(&self, offset: u64) -> u32 {
        self.count(|own| own.is_some_and(|own| own >= offset))
    }

    fn count(&self, fits: impl Fn(Option<u64>) -> bool) -> u32 {
        let count = self.replicas.iter().filter(|own| fits(**own)).count();
        u32::try_from(count).unwrap_or(u32::MAX)
    }
}
