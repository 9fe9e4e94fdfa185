//! The server that a job is bound to.

use serde::{Deserialize, Serialize};

/// What a job remembers of its server. Credentials and restarts do not change it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Target {
    pub addresses: Vec<String>,
    pub database: i64,
}

impl Target {
    /// Any node of a Cluster, or any of the Sentinels, stands for the whole.
    pub fn is_same(&self, other: &Self) -> bool {
        self.database == other.database
            && self.addresses.iter().any(|address| other.addresses.contains(address))
    }

    /// A guess at its URL, without TLS or credentials.
    pub fn url(&self) -> String {
        match self.addresses.first().map_or("", String::as_str) {
            path if path.starts_with('/') => format!("unix://{path}?db={}", self.database),
            address => format!("redis://{address}/{}", self.database),
        }
    }
}

impl std::fmt::Display for Target {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}, database {}", self.addresses.join(" "), self.database)
    }
}
