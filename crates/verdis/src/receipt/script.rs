//! Puts Verdis's Lua scripts together from their parts.

use std::sync::LazyLock;

use serde::Serialize;

use super::{Steps, UserScript};
use crate::connection::{Delivery, Request};
use crate::topology::{Topology, slot_of};
use crate::verdict::Error;

const HEADER: &str = include_str!("header.lua");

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
#[derive(Debug)]
pub(crate) struct Script {
    pub(crate) body: String,
    pub(crate) sha1: String,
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

    /// As [`new`](Self::new), with code that can answer before the header is read.
    pub(crate) fn with_short_cut(short_cut: &str, main: &str) -> Self {
        Self::join([short_cut, HEADER, include_str!("commands.lua"), main])
    }

    fn of(parts: &[&str]) -> Self {
        Self::join([HEADER].into_iter().chain(parts.iter().copied()))
    }

    fn join<'a>(parts: impl IntoIterator<Item = &'a str>) -> Self {
        let parts = parts.into_iter();
        let lines = parts.flat_map(str::lines).map(str::trim);
        let code: Vec<_> =
            lines.filter(|line| !line.is_empty() && !line.starts_with("--")).map(compact).collect();
        Self::with_body(code.join("\n"))
    }

    /// This script, with a user's as the function `pasted`. That starts on the first line, so that its
    /// errors name the lines that they would name outside.
    pub(super) fn around(&self, user: &UserScript) -> Self {
        let has_shebang = user.source.starts_with("#!");
        let start = user.source.find('\n').filter(|_| has_shebang).unwrap_or(0);
        let (shebang, code) = user.source.split_at(start);
        let shebang = match has_shebang {
            true if shebang.contains("allow-oom") => "'allow-oom'",
            true => "''",
            false => "nil",
        };
        Self::with_body(format!(
            "local function pasted(...) local KEYS,ARGV,redis,server=...;{code}\nend \
            local pasted_digest,pasted_shebang='{}',{shebang}\n{}",
            user.digest, self.body
        ))
    }

    fn with_body(body: String) -> Self {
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
