//! TLS with client certificates, and ACL users, on Cluster and Sentinel.

mod flags;

use testkit::{Certificates, Cluster, Sentinels};

use crate::support::{Desk, lines};

const USER: &str = "user app on >pw ~* &* +@all";

fn flags(certificates: &Certificates) -> String {
    let [ca, cert, key] = ["ca", "cert", "key"].map(|name| certificates.path(name));
    format!("--cacert {ca:?} --cert {cert:?} --key {key:?} --user app")
}

/// Runs a job, a transaction and a replay, and has a wrong password refused.
fn use_it(desk: &Desk, flags: &str) {
    desk.write("f", lines(300, |n| format!("INCR n:{}", n % 30)) + "XADD s 1-0 n 1");
    desk.run(&format!("run f {flags} -a wrong"), 2);
    desk.run(&format!("run f --job j --once {flags} -a pw"), 0);
    desk.run(&format!("update n:0 {flags} -a pw -- tr 1 7"), 0);
    desk.run(&format!("replay s --to-stream copy {flags} -a pw"), 0);
}

#[test]
fn a_cluster_works_over_tls_with_a_user() {
    let certificates = Certificates::generate();
    let cluster = Cluster::with(false, &[&certificates.server_config(), "tls-cluster yes", USER]);
    use_it(&Desk::new(cluster.nodes[0].tls_url()), &flags(&certificates));
    let counters: Vec<i64> = (0..30).map(|n| cluster.query(&format!("GET n:{n}"))).collect();
    assert_eq!((counters[0], &counters[1..]), (70, [10; 29].as_slice()));
    assert_eq!(cluster.query::<i64>("XLEN copy"), 1);
}

#[test]
fn sentinel_works_over_tls_with_its_own_credentials() {
    let certificates = Certificates::generate();
    let tls = certificates.server_config();
    let setup = Sentinels::over_tls(&[&tls, USER], &[&tls, "user watcher on >other &* +@all"]);
    let desk = Desk::new("rediss://main".into());
    let sentinel = format!("--sentinel {} --master main", setup.sentinels[0].tls_url());
    let flags = format!("{} {sentinel} --sentinel-user watcher", flags(&certificates));
    use_it(&desk, &format!("{flags} --sentinel-pass other"));
    desk.run(&format!("run f {flags} --sentinel-pass wrong -a pw"), 2);
    assert_eq!((setup.master.number("n:0"), setup.master.number("n:29")), (70, 10));
    assert_eq!(setup.master.entry_numbers("copy"), [1]);
}
