use verdis::internal::SeenCommand;

use super::watches::Watches;

/// Plays steps of the form `CLIENT COMMAND ARGUMENT...` or `event NAME KEY`, and describes each EXEC.
/// A client `a/1` is in database 1. Keys that start with `_` do not match the patterns.
fn play(watches: &mut Watches, script: &str) -> Vec<String> {
    let mut execs = Vec::new();
    for step in script.split(',') {
        let words: Vec<_> = step.split_whitespace().collect();
        if let ["event", name, key] = words[..] {
            watches.event(0, key.as_bytes(), name);
            continue;
        }
        let (client, database) = words[0].split_once('/').unwrap_or((words[0], "0"));
        let quoted: String = words[1..].iter().map(|word| format!(" {word:?}")).collect();
        let seen =
            SeenCommand::parse(format!("1.0 [{database} {client}]{quoted}").as_bytes()).unwrap();
        let writes =
            ["set", "sadd", "ltrim"].contains(&words[1]) && watches.wants_written_keys(words[1]);
        let written = Vec::from_iter(writes.then(|| words[2].as_bytes().to_vec()));
        execs.extend(watches.command(&seen, words[1], &written, |key| !key.starts_with(b"_")).map(
            |exec| {
                exec.conflict.map_or("no conflict".to_owned(), |((_, key), suspect)| {
                    let writer =
                        suspect.writer.map_or("nobody".to_owned(), |writer| writer.address);
                    format!("{} {:?} {writer}", key.escape_ascii(), suspect.reason)
                })
            },
        ));
    }
    execs
}

/// What the client `a` is told, if these steps come between its WATCH and its aborted EXEC.
fn aborted_after(has_events: bool, steps: &str) -> String {
    let mut watches = Watches::default();
    watches.has_events = has_events;
    play(&mut watches, &format!("a watch k l _m, {steps}, a multi, a exec")).concat()
}

#[test]
fn with_events_the_first_real_change_is_blamed() {
    for (steps, expected) in [
        ("b sadd k x, event set l, c set l 1, event set k, d set k 1", "l Write c"),
        ("event expired k, b ping", "k Expired nobody"),
        ("event expired k, event set k, b set k 1", "k Write b"),
        ("event evicted l, b ping", "l Evicted nobody"),
        ("b eval s 0, event set k, lua set k 1", "k Write b"),
        ("event lpush k, b get other", "k Write nobody"),
        ("event ltrim k, b ltrim k 0 9", "k LikelyWrite b"),
        ("event xgroup-create k, b xgroup create k", "k Unattributed nobody"),
        ("b pfcount l", "l LikelyWrite b"),
        ("event set _m, b set _m 1", "no conflict"),
    ] {
        assert_eq!(aborted_after(true, steps), expected, "{steps}");
    }
}

#[test]
fn without_events_the_first_write_in_the_same_database_is_likely() {
    for (steps, expected) in [
        ("b/1 set k 1, c set k 1, d set k 1", "k LikelyWrite c"),
        ("b/1 flushdb", "k Unattributed nobody"),
        ("b flushdb", "k Flush b"),
        ("b/1 swapdb 1 0", "k Flush b"),
    ] {
        assert_eq!(aborted_after(false, steps), expected, "{steps}");
    }
}

#[test]
fn only_an_exec_under_an_open_watch_counts() {
    let execs = |script| play(&mut Watches::default(), script);
    assert_eq!(execs("a watch k, b sadd k x, a multi, a set k 1, a exec"), ["no conflict"]);
    assert_eq!(execs("a watch k, a multi, a exec, a multi, a exec").len(), 1);
    assert!(execs("a watch k, a unwatch, b set k 1, a multi, a exec").is_empty());
    assert!(execs("a watch k, a multi, a discard, a multi, a exec").is_empty());
    assert!(execs("unix:s watch k, b set k 1, unix:s multi, unix:s exec").is_empty());
}

#[test]
fn the_oldest_watches_are_dropped_when_there_are_too_many() {
    let mut watches = Watches::default();
    let keys: String = (0..40_000).map(|n| format!(" k{n}")).collect();
    play(&mut watches, &format!("a watch{keys}, b watch{keys}, c watch{keys}"));
    let execs = play(&mut watches, "d set k7 1, a multi, a exec, c multi, c exec");
    assert_eq!((watches.dropped, execs), (2, vec!["k7 LikelyWrite d".to_owned()]));
}
