//! `verdis audit`.

use std::ffi::OsString;

use serde_json::{Value, json};
use verdis::AuditRecord;

use crate::exit::{Exit, Failure};
use crate::json;
use crate::output::{print, printable, say};
use crate::server::{ServerArgs, TrailArgs};

const NOTES: &str = "\
Only writes made with an actor, as by `run --actor NAME`, are recorded. Old records expire.

Example:
  verdis audit config";

#[derive(clap::Args)]
#[command(after_help = NOTES)]
pub(crate) struct Args {
    /// The key to look up. Its writes are listed oldest first
    key: OsString,
    /// Print JSON Lines
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    trail: TrailArgs,
    #[command(flatten)]
    server: ServerArgs,
}

pub(crate) async fn main(args: Args) -> Result<Exit, Failure> {
    let client = args.server.builder()?.audit(args.trail.audit()).connect().await?;
    let records = client.audit_trail(args.key.as_encoded_bytes()).await?;
    for record in &records {
        if args.json {
            print(to_json(record))?;
        } else {
            let time = json::time(record.time()).unwrap_or_default();
            print(printable(&format!(
                "{time}  {}  {}  {}",
                record.actor(),
                record.command(),
                record.op_id().unwrap_or("-")
            )))?;
        }
    }
    if records.is_empty() {
        say("no records: only writes made with an actor leave one, and a trail expires");
    }
    Ok(Exit::Done)
}

pub(crate) fn to_json(record: &AuditRecord) -> Value {
    json!({
        "key": json::bytes(record.key()),
        "time": json::time(record.time()),
        "actor": record.actor(),
        "op": record.op_id(),
        "command": record.command(),
    })
}
