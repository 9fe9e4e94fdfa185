//! New writes that have the bytes of an abandoned one, and must not lose their effect to it.

use testkit::wait_until;
use verdis::drill::Fault;

use super::retries::{TOKEN, give_up, start};
use super::support::time_out;

#[test]
fn a_stream_of_the_same_command_loses_no_confirmed_write() {
    let (rig, proxy) = start();
    let batch = |count| vec!["INCR n"; count].join(";");
    for later in [400, 1500] {
        let mut first = proxy.connect();
        rig.server.run("DEL n");
        (0..5).for_each(|_| _ = first.ask(&batch(200)));
        give_up(&rig, &proxy, first, &batch(200), "INCR");
        proxy.connect().ask(&batch(later));
        assert_eq!(rig.server.number("n"), 1000 + later as i64);
    }
}

#[test]
fn what_was_answered_before_a_stream_stalled_is_not_confirmed_twice() {
    let (rig, proxy) = start();
    let batch = |count| vec!["INCR n"; count].join(";");
    // The first call of 250 is answered. Then come only the other 200, or as many as at first.
    for (library, retry) in [("other", 200), ("ioredis", 450)] {
        let mut first = proxy.connect();
        rig.server.run("DEL n");
        let is_named = first.ask(&format!("CLIENT SETINFO LIB-NAME {library}")) == "+OK";
        first.ask("INCR warm");
        let (fired, unknown) = (rig.drill.fired(), proxy.metric("unknown_total"));
        rig.drill.inject(Fault::stall("INCR").after(300));
        first.send(&batch(450));
        (1..=250).for_each(|count| assert_eq!(first.next(), format!(":{count}")));
        wait_until("the server has run the rest", || rig.drill.fired() > fired);
        time_out(first);
        wait_until("the proxy has seen the hang-up", || proxy.metric("unknown_total") > unknown);
        rig.settle(fired + 1);

        let retry = if is_named { retry } else { 200 };
        let mut second = proxy.connect();
        second.ask(&batch(retry));
        second.ask(&batch(450));
        assert_eq!(rig.server.number("n"), 250 + retry as i64 + 450, "{library}");
    }
}

#[test]
fn a_heartbeat_and_a_script_that_only_reads_run_again() {
    let (rig, proxy) = start();
    let heartbeat = "EVAL \"if redis.call('get', KEYS[1]) == ARGV[1] then \
        return redis.call('pexpire', KEYS[1], 100000) end return 0\" 1 lock mine";
    let read = "EVAL \"return redis.call('GET', KEYS[1])\" 1 lock";
    for (script, expected) in [(heartbeat, ":0"), (read, "$6 theirs")] {
        rig.server.run("SET lock mine");
        // With its session open, the first EVAL to reach the server is the script's call.
        let mut client = proxy.connect();
        client.ask("INCR other");
        give_up(&rig, &proxy, client, script, "EVAL");
        rig.server.run("SET lock theirs");
        assert_eq!(proxy.connect().ask(script), expected);
    }
}

#[test]
fn what_has_expired_since_is_not_confirmed() {
    let (rig, proxy) = start();
    let expire = |key: &str| {
        wait_until("it has expired", || rig.server.query::<i64>(&format!("EXISTS {key}")) == 0)
    };
    let fenced = "MULTI; SET lock 1 NX PX 500; INCR fence; EXEC";
    give_up(&rig, &proxy, proxy.connect(), fenced, "INCR");
    expire("lock");
    rig.server.run("SET lock 1");
    assert!(proxy.connect().ask(fenced).ends_with("*2 $-1 :2"));

    give_up(&rig, &proxy, proxy.connect(), "INCR hits; PEXPIRE hits 500", "INCR");
    expire("hits");
    assert_eq!(proxy.connect().ask("INCR hits; PEXPIRE hits 500; GET hits"), ":1; :1; $1 1");
}

#[test]
fn a_lock_that_is_granted_again_has_its_whole_lease_and_a_name_is_no_token() {
    let (rig, proxy) = start();
    let lock = format!("SET lock {TOKEN} NX EX 1000");
    give_up(&rig, &proxy, proxy.connect(), &lock, "SET");
    rig.server.run("EXPIRE lock 100");
    assert_eq!(proxy.connect().ask(&lock), "+OK");
    assert!(rig.server.query::<i64>("TTL lock") > 900);

    let named = "SET other worker-01.example.com NX";
    give_up(&rig, &proxy, proxy.connect(), named, "SET");
    assert_eq!(proxy.connect().ask(named), "$-1");
}

#[test]
fn a_write_that_its_caller_has_undone_runs_again() {
    let (rig, proxy) = start();
    rig.server.run("HSET tmp version 1");
    for (commands, stalled, undo, read, expected) in [
        ("MULTI; SET state on; INCR n; EXEC", "INCR", "SET state off", "GET state", "$2 on"),
        (
            "MULTI; HSET h state on; INCR n; EXEC",
            "INCR",
            "HSET h state off",
            "HGET h state",
            "$2 on",
        ),
        ("RENAME tmp live", "RENAME", "HSET tmp version 2", "HGET live version", "$1 2"),
        ("LREM list 1 a", "LREM", "RPUSH list a", "LLEN list", ":0"),
    ] {
        give_up(&rig, &proxy, proxy.connect(), commands, stalled);
        let mut client = proxy.connect();
        client.ask(undo);
        client.ask(commands);
        assert_eq!(client.ask(read), expected, "{commands}");
    }
}

#[test]
fn a_job_is_queued_once_whatever_workers_and_other_producers_do_meanwhile() {
    let (rig, proxy) = start();
    let enqueue = format!("MULTI; HSET job status queued; RPUSH jobs {TOKEN}; EXEC");
    give_up(&rig, &proxy, proxy.connect(), &enqueue, "RPUSH");
    proxy.connect().ask("LPOP jobs; HSET job status done; DEL job; RPUSH jobs other");
    proxy.connect().ask(&enqueue);
    assert_eq!(rig.server.query::<Vec<String>>("LRANGE jobs 0 -1"), ["other"]);
}

#[test]
fn a_new_write_that_takes_a_part_leaves_the_rest_to_the_true_retry() {
    let (rig, proxy) = start();
    let pipeline = "INCR hits; RPUSH jobs a";
    give_up(&rig, &proxy, proxy.connect(), pipeline, "INCR");
    let [mut other, mut retry] = [(); 2].map(|()| proxy.connect());
    assert_eq!([other.ask("PING"), retry.ask("PING")], ["+PONG"; 2]);
    rig.server.signal("STOP");
    other.send("INCR hits");
    other.wait_in_vain();
    retry.send(pipeline);
    retry.wait_in_vain();
    rig.server.signal("CONT");
    assert_eq!([other.next(), retry.next(), retry.next()], [":1", ":2", ":1"]);
}

#[test]
fn what_was_read_before_it_was_removed_reaches_the_retry() {
    let (rig, proxy) = start();
    let long = "v".repeat(1000);
    for (commands, stalled) in
        [("LRANGE q 0 0; LTRIM q 1 -1", "LTRIM"), ("MULTI; LRANGE q 0 0; DEL q; EXEC", "DEL")]
    {
        rig.server.run("DEL q");
        rig.server.run(&format!("RPUSH q {long} next"));
        give_up(&rig, &proxy, proxy.connect(), commands, stalled);
        assert!(proxy.connect().ask(commands).contains(&long), "{commands}");
    }
}
