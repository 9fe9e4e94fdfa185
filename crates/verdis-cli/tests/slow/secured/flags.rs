//! The connection flags and variables that people know from redis-cli and valkey-cli.

use testkit::{Certificates, Cluster, Sentinels, Server, free_port};

use crate::support::{Desk, Ended, direct};

#[test]
fn a_password_in_the_place_of_the_user_works_and_is_never_shown() {
    let server = Server::with(&["requirepass hunter2", "user app on >pw ~* +@all"]);
    let desk = Desk::new(server.url());
    desk.write("f", "ACL WHOAMI");
    let at = |word, port| format!("run f --report r -u redis://{word}@127.0.0.1:{port}");
    for (word, flags, user) in
        [("hunter2", "", "default"), ("app", "-a pw", "app"), ("pw", "--user app", "app")]
    {
        desk.run(&format!("{} --show-values {flags}", at(word, server.port())), 0);
        assert!(desk.read("r").contains(user), "{}", desk.read("r"));
    }
    for port in [free_port(), server.port()] {
        desk.write("f", "INCR n\nINCR n");
        let ended = desk.try_run(&format!("{} --job j{port} --count 1", at("hunter2", port)));
        assert!(!(ended.stderr + &desk.read("r")).contains("hunter2"));
    }
}

#[test]
fn the_switches_and_variables_of_the_usual_clients_are_taken() {
    let server = Server::with(&["requirepass pw"]);
    let desk = Desk::new(server.url());
    desk.write("f", "ZADD z CH 1 a\nZRANGE z 0 -1 WITHSCORES");
    let mut command = desk.command("run f -c -3 --no-auth-warning --report r --show-values");
    let ended = Ended::from(command.env("VALKEYCLI_AUTH", "pw").output().unwrap());
    assert_eq!(ended.code, Some(0), "{}", ended.stderr);
    let in_resp3 = desk.rows("r")[1]["reply"].clone();
    desk.run("run f -a pw --report r --show-values", 0);
    assert_ne!(desk.rows("r")[1]["reply"], in_resp3);
}

#[test]
fn a_server_name_and_a_folder_of_authorities_reach_a_cluster_and_a_sentinels_master() {
    let certificates = Certificates::for_name("cache.test");
    let tls = certificates.server_config();
    let [cert, key] = ["cert", "key"].map(|name| certificates.path(name));
    let flags = format!("--cacertdir {:?} --cert {cert:?} --key {key:?}", cert.parent().unwrap());
    let cluster = Cluster::with(false, &[&tls, "tls-cluster yes"]);
    let desk = Desk::new(cluster.nodes[0].tls_url());
    desk.write("f", "INCR a\nINCR b\nINCR c");
    desk.run(&format!("run f {flags}"), 2).says("--sni");
    desk.run(&format!("run f {flags} --sni cache.test"), 0);
    assert_eq!(["GET a", "GET b", "GET c"].map(|line| cluster.query::<i64>(line)), [1; 3]);

    let setup = Sentinels::over_tls(&[&tls], &[&tls]);
    let sentinel = format!("--sentinel {} --master main", setup.sentinels[0].tls_url());
    desk.run(&format!("run f {flags} {sentinel} --sni cache.test"), 0);
    assert_eq!(setup.master.number("c"), 1);
}

#[test]
fn a_job_on_a_sharded_address_keeps_a_cursor_in_each_keys_slot() {
    let (server, desk) = direct();
    desk.write("f", "INCR a\nINCR b");
    for _ in 0..2 {
        desk.run("run f --job j --once --sharded", 0);
    }
    assert_eq!((server.number("a"), server.number("b")), (1, 1));
    let stored: Vec<String> = server.query("KEYS verdis:*{*}*");
    assert!(stored.len() >= 2, "{stored:?}");
}
