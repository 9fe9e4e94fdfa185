//! Batches that apply exactly once and in order.

use verdis::drill::Fault;
use verdis::redis::Cmd;
use verdis::{Batch, Cause, Verdict};

use crate::support::{NO_RETRY, Rig, letters};

fn chunk(number: usize) -> Batch {
    let mut batch = Batch::new();
    (0..10).for_each(|item| _ = batch.push(Cmd::rpush("list", number * 10 + item)));
    batch
}

#[tokio::test]
async fn a_sequence_rides_out_cuts_in_bounded_server_memory() {
    let rig = Rig::with(|builder| builder.window(40)).await;
    let mut sequence = rig.client.sequence().await.unwrap();
    rig.drill.inject(Fault::random_cuts(7, 300));
    let (mut stream, mut lengths) = (rig.client.stream(), Vec::new());
    for number in 0..300 {
        let mut batch = chunk(number);
        sequence.release(lengths.len() as u64 / 10);
        sequence.append(&mut batch).await.unwrap();
        lengths.extend(
            stream
                .send(batch)
                .await
                .into_iter()
                .flat_map(|report| report.decode::<Vec<usize>>().unwrap()),
        );
    }
    while let Some(report) = stream.next().await {
        lengths.extend(report.decode::<Vec<usize>>().unwrap());
    }
    assert!(rig.drill.fired() >= 5);
    assert_eq!(lengths, (1..=3000).collect::<Vec<_>>());
    assert_eq!(rig.server.query::<Vec<usize>>("LRANGE list 0 -1"), (0..3000).collect::<Vec<_>>());
    let keys: Vec<String> = rig.server.query("KEYS verdis:*");
    assert!(keys.len() == 1 && rig.server.query::<usize>(&format!("HLEN {}", keys[0])) < 10);
}

#[tokio::test]
async fn a_resumed_sequence_settles_its_doubt_and_notices_a_lost_cursor() {
    let rig = Rig::with(|builder| builder.retry(NO_RETRY)).await;
    let mut sequence = rig.client.sequence().await.unwrap();
    rig.drill.inject(Fault::lose_reply("RPUSH").after(10));
    for (number, expected) in [(0, Verdict::Confirmed), (1, Verdict::Unknown)] {
        let mut batch = chunk(number);
        sequence.append(&mut batch).await.unwrap();
        assert_eq!(rig.client.run(batch).await.count(expected), 10);
    }
    rig.settle(1).await;

    let resume = async || {
        let mut resumed = rig.direct.resume_sequence(&sequence.ticket()).unwrap();
        let missing = resumed.skip(&chunk(0)).await.unwrap();
        let mut batch = chunk(1);
        resumed.append_again(&mut batch).await.unwrap();
        (missing.len(), rig.direct.run(batch).await)
    };
    let (missing, report) = resume().await;
    assert_eq!((missing, report.get(0).unwrap().decode::<i64>().unwrap()), (0, 11));

    rig.server.run(&format!("DEL {}", rig.server.query::<Vec<String>>("KEYS verdis:*")[0]));
    let (missing, report) = resume().await;
    assert_eq!(
        (missing, letters(&report), report.get(0).unwrap().cause()),
        (10, "U".repeat(10), Some(Cause::RolledBack))
    );
    assert_eq!(rig.server.query::<usize>("LLEN list"), 20);
}
