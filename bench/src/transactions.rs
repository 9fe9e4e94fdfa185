//! Read, add one, write back.

use redis::{AsyncCommands, Cmd};
use testkit::Server;

use crate::clients::{self, Clients};
use crate::measure::Race;

const TIMES: usize = 5000;

async fn add_one(transaction: verdis::Transaction) {
    let outcome = transaction.run(async |tx| {
        let old: Option<i64> = tx.get("n").await?;
        tx.queue(Cmd::set("n", old.unwrap_or(0) + 1));
        Ok(())
    });
    outcome.await.into_result().unwrap();
}

pub fn uncontended() {
    let server = Server::start();
    let clients = Clients::connect(&server.url());
    let mut blocking = clients::redis_rs(&server.url()).get_connection().unwrap();
    let repeat = |settings: fn(verdis::Transaction, usize) -> verdis::Transaction| {
        clients.wait(async {
            for number in 0..TIMES {
                add_one(settings(clients.verdis.transaction(["n"]), number)).await;
            }
        });
    };
    Race::new("Uncontended read-modify-write", TIMES)
        .enter("Verdis", || repeat(|transaction, _| transaction))
        .enter("redis::transaction", || {
            for _ in 0..TIMES {
                let outcome = redis::transaction(&mut blocking, &["n"], |connection, pipeline| {
                    let old: Option<i64> = redis::Commands::get(connection, "n")?;
                    pipeline.set("n", old.unwrap_or(0) + 1).ignore().query::<Option<()>>(connection)
                });
                outcome.unwrap();
            }
        })
        .enter("Verdis with explain", || repeat(|transaction, _| transaction.explain(true)))
        .enter("Verdis with once", || repeat(|transaction, id| transaction.once(id.to_string())))
        .run(|| {
            assert_eq!(server.number("n"), TIMES as i64);
            server.run("FLUSHALL");
        });
}
