//! Passwords in odd places, credentials that change, and certificates with another name.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use testkit::{Certificates, Cluster, Server, cmd, pipe};
use verdis::{Cause, Client, ClientBuilder, Sentinel};

use crate::support::{letters, once};

async fn user_of(builder: ClientBuilder) -> Result<String, Cause> {
    let client = builder.connect().await.map_err(|error| error.cause())?;
    Ok(client.run(cmd("ACL WHOAMI")).await.decode().unwrap())
}

#[tokio::test]
async fn a_lone_word_in_the_url_is_the_password_or_else_a_user_without_one() {
    let server = Server::with(&["user app on >pw ~* +@all", "user open on nopass ~* +@all"]);
    let with = |word| Client::builder(format!("redis://{word}@127.0.0.1:{}", server.port()));
    assert_eq!(user_of(with("open")).await.unwrap(), "open");
    server.run("CONFIG SET requirepass hunter2");
    assert_eq!(user_of(with("hunter2")).await.unwrap(), "default");
    assert_eq!(user_of(with("open")).await.unwrap(), "open");
    assert_eq!(user_of(with("app").password("pw")).await.unwrap(), "app");
    assert_eq!(user_of(with("pw").username("app")).await.unwrap(), "app");
    assert_eq!(user_of(with("app")).await, Err(Cause::Credentials));
    assert!(!format!("{:?}", server.query::<verdis::redis::Value>("ACL LOG")).contains("hunter2"));
}

/// A token service. `None` means that it is down.
#[derive(Clone, Default)]
struct Token(Arc<Mutex<Option<String>>>);

impl Token {
    fn rotate(&self, servers: &[Server], token: &str) {
        let rules = format!("ACL SETUSER app on resetpass >{token} ~* +@all");
        servers.iter().for_each(|server| server.run(&rules));
        *self.0.lock().unwrap() = Some(token.to_owned());
    }

    fn get(&self) -> Result<(String, String), &'static str> {
        Ok(("app".to_owned(), self.0.lock().unwrap().clone().ok_or("no token today")?))
    }

    fn serve(&self, builder: ClientBuilder) -> ClientBuilder {
        let token = self.clone();
        builder.credentials(move || std::future::ready(token.get()))
    }
}

async fn rotate_under(builder: ClientBuilder, servers: &[Server]) {
    let token = Token::default();
    token.rotate(servers, "first");
    let client = token.serve(builder).connect().await.unwrap();
    let write =
        async || client.run(pipe(&["INCR a", "INCR b", "INCR c"])).await.decode::<Vec<i64>>();
    assert_eq!(write().await.unwrap(), [1; 3]);
    token.rotate(servers, "second");
    assert_eq!(write().await.unwrap(), [2; 3]);
    let leased = client.transaction(["t"]).run(async |tx| Ok(tx.queue(cmd("INCR t"))));
    leased.await.into_result().unwrap();
    token.rotate(servers, "third");
    servers.iter().for_each(|server| server.run("CLIENT KILL USER app"));
    assert_eq!(client.run(once("id", "INCR a")).await.decode::<(i64,)>().unwrap(), (3,));
}

#[tokio::test]
async fn passwords_rotate_on_every_topology() {
    let single = [Server::start()];
    rotate_under(Client::builder(single[0].url()), &single).await;
    single[0].run("FLUSHALL");
    let watcher =
        Server::with(&[&format!("sentinel monitor main 127.0.0.1 {} 2", single[0].port())]);
    let sentinel = Sentinel::new("main").address(watcher.url());
    rotate_under(Client::builder("redis://main").sentinel(sentinel), &single).await;
    let cluster = Cluster::start();
    rotate_under(Client::builder(cluster.url()), &cluster.nodes).await;
}

#[test]
fn a_blocking_provider_that_fails_is_named_and_asked_again() {
    let (servers, token) = ([Server::start()], Token::default());
    let source = token.clone();
    let builder = Client::builder(servers[0].url()).credentials_blocking(move || source.get());
    let client = builder.build_blocking().unwrap();
    let error = client.run(cmd("INCR n")).to_result().unwrap_err();
    assert!(error.to_string().contains("no token today"), "{error}");
    token.rotate(&servers, "late");
    assert_eq!(client.run(cmd("INCR n")).decode::<i64>().unwrap(), 1);
}

#[tokio::test]
async fn a_token_that_was_replaced_on_the_way_is_fetched_again() {
    let server = Server::with(&["user app on >new ~* +@all"]);
    let tokens = Mutex::new(vec!["new", "old"]);
    let next =
        move || Ok::<_, String>(("app".into(), tokens.lock().unwrap().pop().unwrap().into()));
    assert_eq!(
        user_of(Client::builder(server.url()).credentials_blocking(next)).await.unwrap(),
        "app"
    );
}

#[tokio::test]
async fn old_connections_are_replaced_without_failing_anything() {
    let server = Server::start();
    let builder = Client::builder(server.url()).max_connection_age(Duration::from_millis(5));
    let client = builder.connect().await.unwrap();
    let (mut ids, mut rounds) = (std::collections::HashSet::new(), 0);
    while ids.len() < 10 {
        assert_eq!(letters(&client.run(pipe(&["INCR n"; 9000])).await), "C".repeat(9000));
        assert_eq!(letters(&client.run(once(&rounds.to_string(), "INCR n")).await), "C");
        ids.insert(client.run(cmd("CLIENT ID")).await.decode::<i64>().unwrap());
        rounds += 1;
    }
    assert_eq!(server.number("n"), rounds * 9001);
}

#[tokio::test]
async fn a_cluster_that_announces_addresses_needs_the_name_in_its_certificate() {
    let certificates = Certificates::for_name("cache.test");
    let cluster = Cluster::with(false, &[&certificates.server_config(), "tls-cluster yes"]);
    let builder = Client::builder(cluster.nodes[0].tls_url())
        .ca_certificate(certificates.pem("ca"))
        .client_certificate(certificates.pem("cert"), certificates.pem("key"));
    let refused = builder.clone().connect().await.unwrap_err();
    assert!(refused.cause() == Cause::Credentials && refused.to_string().contains("server_name"));
    assert_eq!(user_of(builder.clone().server_name("other.test")).await, Err(Cause::Credentials));
    let client = builder.server_name("cache.test").connect().await.unwrap();
    assert_eq!(letters(&client.run(pipe(&["INCR a", "INCR b", "INCR c"])).await), "CCC");
}
