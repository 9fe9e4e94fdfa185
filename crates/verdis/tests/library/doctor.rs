//! `Client::doctor`. The command's tests cover each finding.

use testkit::Server;
use verdis::doctor::{Check, Feature, Status};

#[tokio::test]
async fn both_clients_say_what_fails_and_for_whom() {
    let server = Server::with(&["maxmemory 100mb", "maxmemory-policy allkeys-lru"]);
    let findings = verdis::Client::connect(server.url()).await.unwrap().doctor().await.unwrap();
    let failing = Vec::from_iter(findings.iter().filter(|one| one.status() == Status::Fails));
    let [eviction] = failing[..] else { panic!("{findings:?}") };
    assert_eq!(eviction.check(), Check::Eviction);
    assert!(eviction.affects().contains(&Feature::Ids));
    assert!(!eviction.affects().contains(&Feature::Batches));
    assert!(eviction.fix().unwrap().contains("maxmemory-policy"));

    let blocking = verdis::blocking::Client::connect(server.url()).unwrap();
    assert_eq!(blocking.doctor().unwrap(), findings);
}
