//! Fills a cache in one pipeline, and does the right thing for each of the five verdicts.
//!
//! `cargo run --example cache_refresh -- redis://127.0.0.1:6390`

use std::error::Error;

use verdis::redis::{Cmd, ExistenceCheck, SetExpiry, SetOptions};
use verdis::{Batch, Cause, Client, Operation, Verdict};

const ROUNDS: usize = 3;

/// Caches a price, unless someone else has cached one first.
fn cache(key: String, price: u32, seconds: u64) -> Cmd {
    let options = SetOptions::default().conditional_set(ExistenceCheck::NX);
    Cmd::set_options(key, price, options.with_expiration(SetExpiry::EX(seconds)))
}

/// Only an operation that got no answer is sent again.
fn is_unanswered(operation: Operation<'_>) -> bool {
    matches!(operation.verdict(), Verdict::Unknown | Verdict::NotRun)
        && operation.cause() != Some(Cause::EarlierAttempt)
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let url = std::env::args().nth(1).ok_or("usage: cache_refresh URL")?;
    let client = Client::connect(url).await?;
    let prefix = format!("verdis-demo:{:08x}:price", fastrand::u32(..));

    // Tea is there twice, and the lifetime of milk is one that the server refuses.
    let prices = [("tea", 350, 60), ("tea", 360, 60), ("milk", 120, 0), ("rice", 240, 60)];
    let mut batch = Batch::new();
    for (product, price, seconds) in prices {
        batch.push(cache(format!("{prefix}:{product}"), price, seconds)).label(product);
    }

    for _ in 0..ROUNDS {
        let report = client.run(batch).await;
        for operation in &report {
            let product = operation.op_id().unwrap_or_default();
            match operation.verdict() {
                Verdict::Confirmed => println!("{product}: cached"),
                Verdict::Unmet => println!("{product}: was cached already"),
                Verdict::Failed => println!("{product}: refused, and not worth another try"),
                Verdict::Unknown if is_unanswered(operation) => {
                    println!("{product}: may be cached; sending it again");
                }
                // The resend said no, perhaps because of the first attempt.
                Verdict::Unknown => println!("{product}: cached, by this program or another"),
                Verdict::NotRun => println!("{product}: not sent; sending it again"),
            }
        }
        // A second SET NX does no harm. For an INCR, this would need `once`.
        batch = report.follow_up_including_unknown(is_unanswered);
        if batch.is_empty() {
            return Ok(());
        }
    }
    Err(format!("{} prices are still not settled", batch.len()).into())
}
