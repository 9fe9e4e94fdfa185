//! SIGHUP, and logins that have gone stale.

use std::fs;

use testkit::{Certificates, Sentinels, Server, wait_until};

use super::support::{PATIENT, Proxy};

const RELOADED: &str = "reloaded the passwords";
const KEPT: &str = "keeping the old passwords";

fn hang_up(proxy: &Proxy, expected: &str) {
    let count = || proxy.desk.read("stderr").matches(expected).count();
    let before = count();
    proxy.running.signal("HUP");
    wait_until(expected, || count() > before);
}

#[test]
fn sighup_takes_a_new_password_and_keeps_every_client() {
    let server = Server::with(&["user app on >first-secret ~* &* +@all"]);
    let file = server.folder().join("password");
    fs::write(&file, "first-secret\n").unwrap();
    let proxy = Proxy::start(&server.url(), &format!("{PATIENT} --user app --pass-file {file:?}"));
    proxy.desk.run(&format!("proxy --listen 0.0.0.0:0 --pass-file {file:?}"), 2).says("--lend");
    let mut client = proxy.connect();
    assert_eq!(client.ask("INCR n"), ":1");

    server.run("ACL SETUSER app resetpass >second-secret");
    fs::write(&file, "second-secret\r\n").unwrap();
    client.send(&["INCR n"; 1000].join(";"));
    hang_up(&proxy, RELOADED);
    (2..=1001).for_each(|count| assert_eq!(client.next(), format!(":{count}")));

    for bad in [&b""[..], b"two\nlines", b"\xff"] {
        fs::write(&file, bad).unwrap();
        hang_up(&proxy, KEPT);
    }
    fs::remove_file(&file).unwrap();
    hang_up(&proxy, KEPT);
    server.run("CLIENT KILL USER app");
    assert_eq!(client.ask("INCR n; ACL WHOAMI"), ":1002; $3 app");
    assert_eq!(proxy.connect().ask("ACL WHOAMI"), "$3 app");
    assert!(!proxy.desk.read("stderr").contains("-secret"));
}

#[test]
fn sighup_takes_new_certificates_unless_one_is_bad() {
    let [old, new] = [(); 2].map(|()| Certificates::generate());
    let mut server = Server::with(&[&old.server_config()]);
    let [ca, cert, key] = ["ca", "cert", "key"].map(|name| old.path(name));
    let flags = format!("{PATIENT} --cacert {ca:?} --cert {cert:?} --key {key:?}");
    let proxy = Proxy::start(&server.tls_url(), &flags);
    let mut client = proxy.connect();
    assert_eq!(client.ask("PING"), "+PONG");

    let renew = |name| fs::write(old.path(name), new.pem(name)).unwrap();
    // The key does not match yet.
    renew("cert");
    hang_up(&proxy, KEPT);
    renew("key");
    fs::write(&ca, "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n").unwrap();
    hang_up(&proxy, KEPT);
    assert_eq!(proxy.connect().ask("PING"), "+PONG");

    renew("ca");
    server.kill();
    hang_up(&proxy, RELOADED);
    server.restart();
    assert_eq!([client.ask("INCR a"), proxy.connect().ask("INCR b")], [":1"; 2]);
}

#[test]
fn sighup_takes_a_new_password_for_the_sentinels() {
    let setup = Sentinels::with(&[], &[]);
    let (sentinel, file) = (&setup.sentinels[0], setup.master.folder().join("password"));
    sentinel.run("ACL SETUSER app on >old +@all");
    fs::write(&file, "old").unwrap();
    let login = format!("--sentinel-user app --sentinel-pass-file {file:?}");
    let proxy = Proxy::start("", &format!("--sentinel {} --master main {login}", sentinel.url()));
    sentinel.run("ACL SETUSER app resetpass >new");
    sentinel.run("CLIENT KILL USER app");
    fs::write(&file, "new").unwrap();
    hang_up(&proxy, RELOADED);
    wait_until("it logs in", || sentinel.query::<String>("CLIENT LIST").contains("user=app"));
}

#[test]
fn a_clients_own_login_works_while_the_proxys_is_stale() {
    let server = Server::with(&["user lent on >old ~* +@all", "user own on >pw ~* +@all"]);
    let proxy = Proxy::start(&server.url(), &format!("{PATIENT} --user lent -a old"));
    server.run("ACL SETUSER lent resetpass >new");
    let mut client = proxy.connect();
    assert_eq!(client.ask("AUTH own pw; INCR n"), "+OK; :1");
    server.run("CLIENT KILL USER own");
    assert_eq!(client.ask("INCR n; ACL WHOAMI"), ":2; $3 own");
    assert!(proxy.connect().ask("HELLO 3 AUTH own pw; ACL WHOAMI").ends_with("; $3 own"));
    // Without a login, a client must not quietly become the default user.
    assert!(proxy.connect().ask("INCR n").contains("WRONGPASS"));
    assert_eq!(server.number("n"), 2);
    wait_until("the server counts as reachable", || proxy.metric("server_up") == 1);
}
