//! Moves money between two accounts from several tasks. Each transfer applies once, even when it is
//! submitted twice or its reply is lost, and each conflict says who caused it.
//!
//! `cargo run --example transfer -- redis://127.0.0.1:6390`

use std::error::Error;

use verdis::redis::{AsyncCommands, Cmd, RedisError};
use verdis::{Audit, Client, Outcome, Receipts};

#[derive(Debug)]
enum Refusal {
    TooPoor(i64),
    Redis(RedisError),
}

impl From<RedisError> for Refusal {
    fn from(error: RedisError) -> Self {
        Self::Redis(error)
    }
}

async fn transfer(client: Client, id: &str, from: String, to: String, amount: i64) {
    let request = format!("{from} {to} {amount}");
    let transaction = client.transaction([&from]).once(id).fingerprint(request).explain(true);
    let outcome = transaction
        .try_run(async |tx| {
            let balance: i64 = tx.get(&from).await?;
            if balance < amount {
                return Err(Refusal::TooPoor(balance));
            }
            tx.queue(Cmd::decr(&from, amount));
            tx.queue(Cmd::incr(&to, amount));
            Ok(balance - amount)
        })
        .await;

    for conflict in outcome.attempts().iter().filter_map(|attempt| attempt.conflict()) {
        println!("{id}: started again: {conflict}");
    }
    match outcome {
        // Redis does not roll back, so a commit can hold a failed command.
        Outcome::Committed { value, report, .. } => match report.to_result() {
            Ok(()) => println!("{id}: paid {amount}, which leaves {value}"),
            Err(error) => println!("{id}: paid in part: {error}"),
        },
        Outcome::AlreadyCommitted { receipt, .. } => match receipt.to_result() {
            Ok(()) => println!("{id}: was paid before"),
            Err(error) => println!("{id}: was paid in part before: {error}"),
        },
        Outcome::Abandoned { error: Refusal::TooPoor(balance), .. } => {
            println!("{id}: not paid: {amount} is more than {balance}");
        }
        Outcome::Abandoned { error: Refusal::Redis(error), .. } => {
            println!("{id}: not paid: {error}")
        }
        Outcome::Conflict { .. } => println!("{id}: not paid: the account is too busy"),
        Outcome::Rejected { error, .. } | Outcome::NotRun { error, .. } => {
            println!("{id}: not paid: {error}");
        }
        Outcome::Unknown { error, .. } => println!("{id}: submit it again to find out: {error}"),
    }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let url = std::env::args().nth(1).ok_or("usage: transfer URL")?;
    let run = format!("{:08x}", fastrand::u32(..));
    let client = Client::builder(url)
        .receipts(Receipts::new().prefix(format!("verdis-demo:{run}:")))
        .audit(Audit::new().prefix(format!("verdis-demo:{run}:audit:")))
        .actor("transfers")
        .connect()
        .await?;

    // The hash tag keeps both accounts in one slot of a Cluster.
    let [from, to] = ["checking", "savings"].map(|name| format!("verdis-demo:{{{run}}}:{name}"));
    for (account, balance) in [(&from, 100), (&to, 0)] {
        client.run(Cmd::set_ex(account, balance, 3600)).await.to_result()?;
    }

    let orders = [("order-1", 30), ("order-2", 25), ("order-1", 30), ("order-3", 500)];
    let tasks = orders.map(|(id, amount)| {
        tokio::spawn(transfer(client.clone(), id, from.clone(), to.clone(), amount))
    });
    for task in tasks {
        task.await?;
    }

    let report = client.run(verdis::redis::pipe().get(&from).get(&to)).await;
    let (checking, savings): (i64, i64) = report.decode()?;
    println!("checking {checking}, savings {savings}");
    Ok(())
}
