//! What can never succeed fails without using up the retry budget, and says why.

use std::time::Duration;

use testkit::{Certificates, Server, cmd, free_port};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use verdis::drill::{Drill, Fault};
use verdis::redis::ProtocolVersion;
use verdis::{Batch, Cause, Client, ClientBuilder, Retry};

use crate::support::{letters, once};

fn tireless(url: String) -> ClientBuilder {
    Client::builder(url).retry(Retry::new().attempts(u32::MAX).deadline(Duration::MAX))
}

async fn soon<T>(work: impl Future<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(60), work).await.expect("it keeps trying")
}

#[tokio::test]
async fn a_request_or_a_reply_above_the_limit_is_not_tried_for_ever() {
    let server = Server::with(&["proto-max-bulk-len 1mb"]);
    let client = tireless(server.url()).max_reply_bytes(1 << 20).connect().await.unwrap();
    let error = soon(client.audit_trail(vec![b'k'; 32 << 20])).await.unwrap_err();
    assert!(error.to_string().contains("proto-max-bulk-len"), "{error}");
    let mut batch = Batch::new();
    batch.push(cmd("SET k").arg(vec![0_u8; 32 << 20]).clone()).once("id");
    // A new connection sends the script's source first, and then Redis 8 gives no error at all.
    let brief = Client::builder(server.url()).timeout(Duration::from_secs(3));
    let brief = brief.retry(Retry::new().attempts(1)).connect().await.unwrap();
    let error = soon(brief.run(&batch)).await.to_result().unwrap_err();
    assert!(error.to_string().contains("proto-max-bulk-len"), "{error}");
    let mut small = Batch::new();
    small.push(cmd("INCR n")).once("small");
    client.run(small).await.to_result().unwrap();
    let error = soon(client.run(batch)).await.to_result().unwrap_err();
    assert!(error.to_string().contains("proto-max-bulk-len"), "{error}");

    server.run("SETRANGE verdis:receipt:long 900000 x");
    let narrow = tireless(server.url()).max_reply_bytes(800_000).connect().await.unwrap();
    assert_eq!(soon(narrow.receipt("long")).await.unwrap_err().cause(), Cause::Protocol);
}

#[tokio::test]
async fn a_wrong_password_is_named_although_another_seed_is_down() {
    let server = Server::with(&["requirepass right"]);
    let builder = tireless(server.url()).seed(format!("redis://127.0.0.1:{}", free_port()));
    assert_eq!(builder.password("wrong").connect().await.unwrap_err().cause(), Cause::Credentials);
}

#[tokio::test]
async fn plain_text_to_a_tls_port_suggests_tls() {
    let certificates = Certificates::generate();
    let server = Server::with(&[&certificates.server_config()]);
    let error = Client::connect(server.tls_url().replace("rediss", "redis")).await.unwrap_err();
    assert!(error.to_string().contains("rediss://"), "{error}");
}

/// A proxy that hangs up, as twemproxy does, at a request with HELLO, INFO or MULTI in it.
async fn strict_proxy(server: &Server) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (url, port) = (format!("redis://{}", listener.local_addr().unwrap()), server.port());
    let relay = move |mut client: TcpStream| async move {
        let (mut server, mut buffer) = (TcpStream::connect(("127.0.0.1", port)).await?, [0; 4096]);
        let ((mut requests, mut to_client), (mut replies, mut to_server)) =
            (client.split(), server.split());
        let forward = async {
            loop {
                let len = requests.read(&mut buffer).await?;
                let text = String::from_utf8_lossy(&buffer[..len]);
                if len == 0 || ["HELLO", "INFO", "MULTI"].iter().any(|name| text.contains(name)) {
                    return std::io::Result::Ok(0);
                }
                to_server.write_all(&buffer[..len]).await?;
            }
        };
        tokio::select! { ended = forward => ended, ended = tokio::io::copy(&mut replies, &mut to_client) => ended }
    };
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            tokio::spawn(relay(client));
        }
    });
    url
}

#[tokio::test]
async fn a_proxy_that_hangs_up_at_hello_takes_plain_commands_and_refuses_the_rest() {
    let server = Server::start();
    let builder = tireless(strict_proxy(&server).await);
    let client = builder.clone().connect().await.unwrap();
    assert_eq!(letters(&client.run(cmd("INCR n")).await), "C");
    let mut audited = Batch::from(cmd("INCR n"));
    audited.actor("me");
    let transaction = client.transaction(["n"]).run(async |tx| Ok(tx.queue(cmd("INCR n"))));
    for error in [
        soon(client.run(once("id", "INCR n"))).await.to_result().unwrap_err(),
        soon(client.run(audited)).await.to_result().unwrap_err(),
        soon(transaction).await.into_result().unwrap_err(),
        builder.clone().protocol(ProtocolVersion::RESP3).connect().await.unwrap_err(),
        builder.database(1).connect().await.unwrap_err(),
    ] {
        assert!(
            error.cause() == Cause::Unsupported && error.to_string().contains("twemproxy"),
            "{error}"
        );
    }
    assert_eq!(server.number("n"), 1);
}

#[tokio::test]
async fn a_few_cuts_at_hello_are_not_taken_for_such_a_proxy() {
    let server = Server::start();
    let drill = Drill::start(&Client::connect(server.url()).await.unwrap()).await.unwrap();
    drill.inject(Fault::cut_before("HELLO").times(5));
    let client = Client::connect(drill.url()).await.unwrap();
    assert_eq!((letters(&client.run(once("id", "INCR n")).await), drill.fired()), ("C".into(), 5));
}
