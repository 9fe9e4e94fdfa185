//! Puts Verdis's Lua scripts together from their parts.

use std::sync::LazyLock;

use serde::Serialize;

use super::Steps;
use crate::connection::{Delivery, Request};
use crate::topology::{Topology, slot_of};
use crate::verdict::Error;

pub(crate) static SCRIPT: LazyLock<Script> = LazyLock::new(|| {
    Script::new(concat!(
        include_str!("lifetime.lua"),
        include_str!("records.lua"),
        include_str!("user_script.lua"),
        include_str!("steps.lua"),
        include_str!("audit/trail.lua"),
        include_str!("receipt.lua"),
        include_str!("cursor.lua"),
        include_str!("once.lua"),
        include_str!("units.lua"),
    ))
});

/// A Lua source without its comments and spare spaces, which would only fill packets.
pub(crate) struct Script {
    pub(crate) body: String,
    sha1: String,
}

/// A script that writes a cursor or a receipt, and runs no commands of the user's.
pub(crate) fn record_script(main: &str) -> Script {
    Script::of(&[include_str!("lifetime.lua"), include_str!("records.lua"), main])
}

/// Drops the spaces around operators. The scripts quote with `'` alone, and never escape it.
fn compact(line: &str) -> String {
    let mut pieces: Vec<_> = line.split('\'').map(str::to_owned).collect();
    for code in pieces.iter_mut().step_by(2) {
        for sign in ["=", ",", "{", "}", "(", ")", "<", ">", "+", "~"] {
            *code = code.split(sign).map(str::trim).collect::<Vec<_>>().join(sign);
        }
    }
    pieces.join("'")
}

impl Script {
    /// A script that runs the user's commands.
    pub(crate) fn new(main: &str) -> Self {
        Self::of(&[include_str!("commands.lua"), main])
    }

    fn of(parts: &[&str]) -> Self {
        let parts = [include_str!("header.lua")].into_iter().chain(parts.iter().copied());
        let lines = parts.flat_map(str::lines).map(str::trim);
        let code: Vec<_> =
            lines.filter(|line| !line.is_empty() && !line.starts_with("--")).map(compact).collect();
        let body = code.join("\n");
        Self { sha1: redis::Script::new(&body).get_hash().to_owned(), body }
    }

    /// The first two words of a call.
    pub(crate) fn invocation(&self, is_loaded: bool) -> [&str; 2] {
        if is_loaded { ["EVALSHA", &self.sha1] } else { ["EVAL", &self.body] }
    }

    /// Makes a call that is safe to repeat. `keys` lie in one slot, and there is at least one.
    pub(crate) async fn call(
        &self,
        topology: &Topology,
        database: i64,
        keys: &[Vec<u8>],
        header: &impl Serialize,
        argument: &[u8],
    ) -> Result<Delivery, Error> {
        let slot = keys.first().map_or(0, |key| slot_of(key));
        let mut steps = Steps::default();
        steps.text(argument);
        let ask = async |is_loaded| {
            let mut request = Request::default();
            steps.encode(self.invocation(is_loaded), keys, header, &mut request);
            topology.ask(slot, database, &request, topology.retry()).await
        };
        let delivery = ask(true).await?;
        if delivery.errors().any(|line| line.starts_with(b"NOSCRIPT")) {
            return ask(false).await;
        }
        Ok(delivery)
    }
}
