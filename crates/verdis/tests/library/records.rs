//! What `tracing` is told.

use std::io::Write;
use std::sync::{Arc, LazyLock, Mutex};

use testkit::{cmd, pipe};
use verdis::Batch;
use verdis::drill::Fault;
use verdis::redis::AsyncCommands;

use crate::support::{Rig, letters, until};

#[derive(Clone, Default)]
struct Captured(Arc<Mutex<Vec<u8>>>);

impl Write for Captured {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

/// With a single subscriber, `tracing` caches what another test's thread says of a call site.
static SECOND_SUBSCRIBER: LazyLock<tracing::Dispatch> =
    LazyLock::new(|| tracing_subscriber::registry().into());

#[tokio::test]
async fn records_are_complete_and_redacted() {
    LazyLock::force(&SECOND_SUBSCRIBER);
    let captured = Captured::default();
    let writer = captured.clone();
    let subscriber = tracing_subscriber::fmt()
        .with_max_level(tracing::Level::DEBUG)
        .with_writer(move || writer.clone());
    let _guard = tracing::subscriber::set_default(subscriber.finish());
    let take = || String::from_utf8(std::mem::take(&mut captured.0.lock().unwrap())).unwrap();
    let rig = Rig::with(|builder| builder.key_salt("pepper").window(1)).await;

    let mut batch = Batch::new();
    batch.push(cmd("set secret-key secret-value")).label("order-7");
    batch.push(cmd("NOSUCH secret-value"));
    let report = rig.client.run(batch).await;
    let key_id = rig.client.redactor().key_id(b"secret-key");
    assert_ne!(key_id, rig.direct.redactor().key_id(b"secret-key"));
    let text = take();
    let first = format!(
        r#"batch="{}" index=0 op="order-7" command="SET" key_id="{key_id}" verdict="confirmed" attempts=1"#,
        report.id()
    );
    assert!(
        text.contains(&first)
            && text.contains(r#"command="NOSUCH" verdict="failed" attempts=1 error="ERR""#),
        "{text}"
    );
    assert!(!format!("{text}{report:?}").contains("secret"), "{text}{report:?}");

    let outcome = rig
        .client
        .transaction(["secret-key"])
        .run(async |tx| tx.get::<_, String>("secret-key").await.map(drop))
        .await;
    let text = take();
    assert!(
        text.contains(&format!(r#"attempt=1 result="committed" watched="{key_id}""#)),
        "{text}"
    );
    assert!(!format!("{text}{outcome:?}").contains("secret"), "{text}");

    rig.drill.inject(Fault::stall("INCR"));
    tokio::select! {
        report = rig.client.run(pipe(&["INCR n", "INCR n"])) => panic!("{}", letters(&report)),
        () = until("the first is written", || rig.drill.fired() == 1) => {}
    }
    let text = take();
    assert!(
        text.contains(r#"verdict="unknown" attempts=1 cause="cancelled""#)
            && text.contains(r#"verdict="not_run" attempts=0"#),
        "{text}"
    );
}
