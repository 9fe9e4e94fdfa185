//! Users' scripts and functions run as they do directly, and once.

use testkit::{Endpoint, Server, wait_until};
use verdis::drill::Fault;
use verdis::redis::Script;

use super::support::{PATIENT, Proxy, Wire};
use crate::support::Rig;

const COUNT: &str = "return redis.call('INCR', KEYS[1])";

fn digest(source: &str) -> String {
    Script::new(source).get_hash().to_owned()
}

/// Loads a script behind the proxy's back, and gives the command that counts `n` with it.
fn load_directly(server: &Server) -> String {
    Wire::to(&server.url()).ask(&format!("SCRIPT LOAD \"{COUNT}\""));
    format!("EVALSHA {} 1 n", digest(COUNT))
}

#[test]
fn a_script_that_the_server_already_has_gets_its_reply_after_a_cut() {
    let rig = Rig::start();
    let proxy = Proxy::start(&rig.drill.url(), PATIENT);
    let (mut client, count) = (proxy.connect(), load_directly(&rig.server));
    // As a client's `Script` does.
    if client.ask(&count).starts_with("-NOSCRIPT") {
        assert_eq!(client.codes(&format!("SCRIPT LOAD \"{COUNT}\"; {count}")), "$40 :1");
    }
    for expected in [":2", ":3"] {
        rig.drill.inject(Fault::lose_reply("EVAL"));
        assert_eq!(client.ask(&count), expected);
    }
    rig.settle(2);
    assert_eq!((rig.server.number("n"), proxy.metric("saved_writes_total")), (3, 2));
}

#[test]
fn a_script_whose_source_no_one_gives_still_runs_once() {
    let rig = Rig::start();
    rig.server.run("ACL SETUSER default -script +script|load");
    let proxy = Proxy::start(&rig.drill.url(), PATIENT);
    let (mut client, count) = (proxy.connect(), load_directly(&rig.server));
    // In a pipeline or block, a NOSCRIPT would let the other commands apply without it.
    assert_eq!(client.ask(&format!("MULTI; {count}; EXEC")), "+OK; +QUEUED; *1 :1");
    let mut counted = 1;
    let replies = [(); 3].map(|()| client.codes(&count));
    counted += replies.iter().filter(|reply| reply.starts_with(':')).count() as i64;
    assert!(replies[1..].iter().all(|reply| reply.starts_with(':')), "{replies:?}");

    rig.drill.inject(Fault::lose_reply("EVALSHA"));
    assert!(client.ask(&count).starts_with("-UNKNOWN it ran once"));
    rig.drill.inject(Fault::hold("EVALSHA"));
    assert_eq!(client.ask(&count), format!(":{}", counted + 2));
    rig.drill.release();
    rig.settle(2);
    assert_eq!((rig.server.number("n"), proxy.metric("unguarded_writes_total")), (counted + 2, 0));
}

#[test]
fn a_looping_script_that_only_reads_can_be_killed() {
    let server = Server::with(&["lua-time-limit 10"]);
    let proxy = Proxy::start(&server.url(), "");
    let (mut client, mut direct) = (proxy.connect(), Wire::to(&server.url()));
    let script = "EVAL \"local function is_over() return redis.call('GET', 'stop') end \
        while not select(2, pcall(is_over)) do end return 1\" 0";
    // The first call sends the source, and later ones have it pasted in.
    for _ in 0..2 {
        client.send(&format!("DEL stop; {script}; INCR n"));
        wait_until("it loops", || direct.codes("GET n") == "-BUSY");
        assert_eq!(direct.ask("SCRIPT KILL"), "+OK");
        let replies = [(); 3].map(|()| client.next());
        assert!(
            replies[1].contains("Script killed by user") && replies[2].starts_with(':'),
            "{replies:?}"
        );
        assert_eq!(client.ask(&format!("SET stop 1; {script}")), "+OK; :1");
    }
    assert_eq!(server.number("n"), 2);
}

#[test]
fn publish_and_scripts_that_only_read_run_where_writes_are_refused() {
    let server = Server::start();
    server.run("SET k v");
    let replica = server.replica(&[]);
    let commands = "PUBLISH c m; EVAL \"return redis.call('GET', 'k')\" 0; SET k w; PUBLISH c m";
    let on_replica = Proxy::start(&replica.url(), PATIENT);
    assert_eq!(on_replica.connect().codes(commands), ":0 $1 -READONLY :0");

    let proxy = Proxy::start(&server.url(), PATIENT);
    let (mut old, mut listener) = (proxy.connect(), Wire::to(&server.url()));
    assert_eq!(old.codes("INCR n"), ":1");
    listener.ask("SUBSCRIBE d");
    server.run("CONFIG SET min-replicas-to-write 2");
    let hidden = "EVAL \"return (redis.call)(ARGV[1], 'd', 'once')\" 0 PUBLISH; PUBLISH d end";
    assert_eq!(old.codes(hidden), ":1 :1");
    assert!(listener.next().ends_with("once") && listener.next().ends_with("end"));
    for mut client in [old, proxy.connect()] {
        assert_eq!(client.codes(commands), ":0 $1 -NOREPLICAS :0");
    }
}

#[test]
fn scripts_answer_as_they_do_directly_also_once_they_are_pasted() {
    let (server, proxy) = super::start();
    let other = Server::start();
    let (mut client, mut direct) = (proxy.connect(), Wire::to(&other.url()));
    for source in [
        "(function() end)() return {KEYS, ARGV}",
        "return redis.replicate_commands()",
        "local deep = {1} for _ = 1, 300 do deep = {deep} end return deep",
        "redis.call(ARGV[1], 1) return redis.call('INCR', KEYS[1]) -- no line end",
        "if redis.call('INCR', 'odd') % 2 == 0 then\nreturn redis.error_reply('OWN text') end",
        "if redis.call('INCR', 'calls') % 2 == 0 then\nredis.call('LPUSH', 'calls', 1) end",
        "if redis.call('INCR', 'runs') % 2 == 0 then\n\nerror('own') end return {ok = 'FINE'}",
        "redis.call('FLUSHALL') redis.call('INCR', KEYS[1]) return {double = 1.5}",
        "return 1 end redis.call('SET', 'escaped', 1) local function rest()",
    ] {
        // Redis 6.2 pastes a source into a function too, and does not survive this one.
        if source.contains("escaped") && !server.is_at_least(7, 0) {
            continue;
        }
        for command in [format!("EVAL \"{source}\""), format!("EVALSHA {}", digest(source))]
            .iter()
            .cycle()
            .take(4)
        {
            let commands =
                format!("{command} 2 n n SELECT; INCR n; SCRIPT EXISTS {}", digest(source));
            if !(source.contains("escaped") && command.starts_with("EVALSHA")) {
                assert_eq!(client.ask(&commands), direct.ask(&commands), "{command}");
            }
        }
    }
    // This is not sent directly, where Redis 6.2 answers it by closing the connection.
    let raises = "return setmetatable({1, {2.5, false}}, {__index = function() error('no') end})";
    for _ in 0..3 {
        assert_eq!(client.ask(&format!("EVAL \"{raises}\" 0")), "*2 :1 *2 :2 $-1");
    }
    let read_only = format!("EVAL \"return 7\" 0; EVALSHA_RO {} 0", digest("return 7"));
    assert_eq!(client.codes(&read_only), direct.codes(&read_only));
    assert_eq!(server.number("escaped"), 0);
}

/// A command that counts `n` and that only a MULTI can guard, and its name.
fn load_function(server: &Server) -> (&'static str, &'static str) {
    // Redis 6.2 has no functions, and a script that switches the protocol goes the same way.
    if !server.is_at_least(7, 0) {
        return ("EVAL \"redis.setresp(3) return redis.call('INCR', 'n')\" 0", "EVAL");
    }
    let library = "#!lua name=own\nredis.register_function('add', function(keys) return redis.call('INCR', keys[1]) end)";
    Wire::to(&server.url()).ask(&format!("FUNCTION LOAD \"{library}\""));
    ("FCALL add 1 n", "FCALL")
}

#[test]
fn a_function_runs_once_and_leaves_the_clients_transactions_alone() {
    let rig = Rig::start();
    let proxy = Proxy::start(&rig.drill.url(), PATIENT);
    let (mut client, (write, name)) = (proxy.connect(), load_function(&rig.server));
    assert_eq!(client.ask(&format!("{write}; {write}; GET n")), ":1; :2; $1 2");
    assert_eq!(client.ask("INCR m; MULTI; GET m; EXEC"), ":1; +OK; +QUEUED; *1 $1 1");
    assert_eq!(client.ask(write), ":3");
    assert_eq!(client.ask("WATCH m; MULTI; INCR m; EXEC"), "+OK; +OK; +QUEUED; *1 :2");
    rig.drill.inject(Fault::lose_reply(name));
    assert_eq!(client.codes(&format!("{write}; INCR m")), "-UNKNOWN :3");
    rig.drill.inject(Fault::hold(name));
    assert_eq!(client.ask(write), ":5");
    rig.drill.release();
    rig.settle(2);
    assert_eq!(rig.server.number("n"), 5);

    // A refusal for lack of memory does not leave the next one unguarded.
    let mut client = proxy.connect();
    client.ask("SELECT 1");
    rig.server.run("CONFIG SET maxmemory 1");
    client.ask(write);
    rig.server.run("CONFIG SET maxmemory 0");
    rig.drill.inject(Fault::hold(name));
    assert_eq!(client.ask(write), ":1");
}

/// A server that loads its log takes a WATCH, refuses the script behind it, and then touches the key.
#[test]
fn a_function_stays_guarded_after_an_earlier_watch_was_broken() {
    let server = Server::start();
    let endpoint = Endpoint::before(&server);
    let proxy = Proxy::start(&endpoint.url(), PATIENT);
    let (mut client, (write, _)) = (proxy.connect(), load_function(&server));
    assert_eq!(client.ask("INCR n"), ":1");
    server.run("SCRIPT FLUSH");
    endpoint.hold("$5\r\nWATCH\r\n", 1);
    client.send(write);
    wait_until("it watches a second time", || endpoint.is_holding());
    for key in server.query::<Vec<String>>("KEYS verdis:session:*") {
        server.run(&format!("EXPIRE {key} 600"));
    }
    endpoint.release();
    assert_eq!(client.next(), ":2");
    assert_eq!(client.ask(write), ":3");
    assert_eq!(proxy.metric("unguarded_writes_total"), 0);
}

#[test]
fn a_function_is_guarded_as_soon_as_a_busy_server_is_free() {
    let server = Server::with(&["lua-time-limit 10"]);
    let proxy = Proxy::start(&server.url(), PATIENT);
    let (mut client, (write, _)) = (proxy.connect(), load_function(&server));
    assert_eq!(client.ask("INCR n"), ":1");
    let (mut looper, mut direct) = (Wire::to(&server.url()), Wire::to(&server.url()));
    assert_eq!(direct.ask("PING"), "+PONG");
    // The second time, the connection has its WATCH already.
    for count in [":2", ":3"] {
        looper.send("EVAL \"while true do end\" 0");
        wait_until("it loops", || direct.codes("GET n") == "-BUSY");
        assert_eq!(client.codes(write), "-BUSY");
        direct.ask("SCRIPT KILL");
        looper.next();
        assert_eq!(client.ask(write), count);
    }
    assert_eq!(proxy.metric("unguarded_writes_total"), 0);
}

#[test]
fn a_script_that_selects_applies_once_whatever_the_user_may_select() {
    for (rights, database) in [("+select", 1), ("+select|1 +select|2", 1), ("+select|2", 0)] {
        let rig = Rig::start();
        if !rig.server.is_at_least(7, 0) && database == 0 {
            // Its scripts cannot ask the ACL, and so cannot see this coming.
            continue;
        }
        rig.server.run(&format!("ACL SETUSER app on >pw ~* +@all -select {rights}"));
        let proxy = Proxy::start(&rig.drill.url(), PATIENT);
        let mut client = proxy.connect();
        client.ask(&format!("AUTH app pw; SELECT {database}"));
        rig.drill.inject(Fault::lose_reply("EVAL"));
        let script = "EVAL \"redis.call('SELECT', 2) return redis.call('INCR', 'n')\" 0";
        // Where it cannot return to its database, its reply cannot be kept.
        assert_eq!(client.codes(script), if database == 0 { "-UNKNOWN" } else { ":1" });
        rig.settle(1);
        assert_eq!(Wire::to(&rig.server.url()).ask("SELECT 2; GET n"), "+OK; $1 1", "{rights}");
    }
}
