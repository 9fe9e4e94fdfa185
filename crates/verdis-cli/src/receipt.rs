//! `verdis receipt`.

use std::ffi::OsString;
use std::time::SystemTime;

use serde_json::json;
use verdis::{Receipt, ReceiptId, ReceiptState};

use crate::exit::{Exit, Failure};
use crate::json;
use crate::output::{print, say};
use crate::server::{ReceiptArgs, ServerArgs};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The operation's id
    id: String,
    /// If it has no receipt, block the id so that it cannot apply
    #[arg(long)]
    void: bool,
    /// A key of the operation; on a Cluster, a receipt of an earlier release is found only with it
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
