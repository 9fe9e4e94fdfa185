//! `verdis receipt`.

use std::ffi::OsString;
use std::time::SystemTime;

use serde_json::json;
use verdis::{Receipt, ReceiptId, ReceiptState};

use crate::exit::{Exit, Failure};
use crate::json;
use crate::output::{print, say};
use crate::server::{ReceiptArgs, ServerArgs};

const NOTES: &str = "\
A missing receipt does not prove that the write failed: it may still be on its way, or its receipt
may have expired.

Examples:
  verdis receipt payment-8841
  verdis receipt payment-8841 --void";

#[derive(clap::Args)]
#[command(after_help = NOTES)]
pub(crate) struct Args {
    /// The id that the write was sent with, as by `run --id` or `update --once`
    id: String,
    /// If the id has no receipt, block it, so that a write that arrives late cannot apply
    #[arg(long)]
    void: bool,
    /// A key that the write used. Needed only on a Cluster, to find a receipt that an earlier
    /// Verdis release stored
    #[arg(long, value_name = "KEY")]
    for_key: Option<OsString>,
    #[command(flatten)]
    receipts: ReceiptArgs,
    #[command(flatten)]
    server: ServerArgs,
}

pub(crate) async fn main(args: Args) -> Result<Exit, Failure> {
    let client = args.server.builder()?.receipts(args.receipts.receipts()).connect().await?;
    let mut id = ReceiptId::new(&args.id);
    if let Some(key) = &args.for_key {
        id = id.for_key(key.as_encoded_bytes());
    }
    let receipt =
        if args.void { Some(client.void_id(id).await?) } else { client.receipt(id).await? };
    let state = receipt.as_ref().map(Receipt::state);
    let expires = receipt
        .as_ref()
        .and_then(|receipt| json::time(SystemTime::now().checked_add(receipt.expires_in()?)?));
    let replies: Vec<_> = receipt
        .iter()
        .flat_map(Receipt::replies)
        .map(|reply| reply.map_or(json!({ "missing": true }), json::reply))
        .collect();
    print(json!({
        "id": args.id,
        "state": state.map_or("none", ReceiptState::as_str),
        "written": receipt.as_ref().and_then(Receipt::written_at).and_then(json::time),
        "expires": expires,
        "replies": replies,
    }))?;
    match state {
        None => say(
            "no receipt: it has not applied, or its receipt is gone; it may still be on its way (--void blocks it)",
        ),
        Some(ReceiptState::Voided) => say(format_args!(
            "no receipt, and blocked until {}",
            expires.as_deref().unwrap_or("its marker is deleted")
        )),
        Some(_) if args.void => say("not voided: it has already run"),
        Some(_) => {}
    }
    Ok(Exit::Done)
}
