//! Rebuilds totals per customer from a stream of orders into SQLite, without async. The job stops
//! halfway and resumes, and an order that was published twice counts once.
//!
//! `cargo run --example projection -- redis://127.0.0.1:6390 totals.db`

use std::error::Error;

use verdis::Batch;
use verdis::blocking::Client;
use verdis::redis::Cmd;
use verdis::replay::sink::{Sqlite, rusqlite};

const TABLE: &str = "CREATE TABLE totals (customer TEXT PRIMARY KEY, cents INTEGER NOT NULL)";
const ADD: &str = "INSERT INTO totals VALUES (:customer, :cents)
                   ON CONFLICT DO UPDATE SET cents = cents + excluded.cents";

fn publish_orders(client: &Client, stream: &str) -> Result<(), verdis::Error> {
    let mut batch = Batch::new();
    for (order, customer, cents) in [(1, 7, 500), (2, 8, 250), (2, 8, 250), (3, 7, 125)] {
        let fields = [("order", order), ("customer", customer), ("cents", cents)];
        batch.push(Cmd::xadd(stream, "*", &fields));
    }
    batch.push(Cmd::expire(stream, 3600));
    client.run(batch).to_result()
}

fn main() -> Result<(), Box<dyn Error>> {
    let mut arguments = std::env::args().skip(1);
    let (url, path) =
        arguments.next().zip(arguments.next()).ok_or("usage: projection URL NEW-FILE")?;
    let database = rusqlite::Connection::open(&path)?;
    database.execute_batch(TABLE)?;

    let client = Client::connect(url)?;
    let stream = format!("verdis-demo:{:08x}:orders", fastrand::u32(..));
    publish_orders(&client, &stream)?;

    // The checkpoint commits with the rows, so a crash at any point would end the same way.
    for limit in [2, u64::MAX] {
        let replay = client.replay(&stream, ..).job("totals").key_field("order").limit(limit);
        let summary = replay.run(Sqlite::statement(&path, ADD)?)?;
        println!("{} applied, {} repeated", summary.delivered(), summary.duplicates());
    }

    let mut query = database.prepare("SELECT customer, cents FROM totals ORDER BY customer")?;
    let mut rows = query.query([])?;
    while let Some(row) = rows.next()? {
        println!("customer {}: {}", row.get::<_, String>(0)?, row.get::<_, i64>(1)?);
    }
    Ok(())
}
