//! Without faults, a caller cannot tell a session from a bare connection.

use fastrand::Rng;
use testkit::Server;
use verdis::redis::{self, Cmd, ProtocolVersion, Value};
use verdis::{Batch, Client, Operation};

use super::in_session;

/// `K` is any key; `S`, `H`, `L`, `T`, `Z`, `X` and `G` are mostly of the right type. `N` is a small number,
/// `B` a huge one, `F` a float, `M` a member and `I` a rising stream id.
const COMMANDS: &str = "
    SET S M, SET S N, SET S B, SET S M NX, SET S M XX GET, SET S N EX 1000, GET K, GETSET S N, GETDEL S, GETEX S PERSIST,
    APPEND S M, STRLEN S, SETRANGE S N M, GETRANGE S 0 N, MSET S M S N, MSETNX S M K N, MGET K K K, INCR S, DECR S,
    INCRBY S B, DECRBY S N, INCRBYFLOAT S F, INCREX S, INCREX S BYFLOAT F, SETBIT S N 1, BITCOUNT S, BITOP OR S S S,
    BITFIELD S OVERFLOW FAIL INCRBY u2 0 N GET u8 0, BITFIELD S SET i64 0 B GET i64 0, LCS S S IDX, PFADD p M, PFCOUNT p,
    DEL K, UNLINK K K, EXISTS K K, TYPE K, RENAME K K, RENAMENX K K, COPY K K, PERSIST K, EXPIREAT K 9999999999, SORT L ALPHA,
    HSET H M M, HSET H M B, HSETNX H M N, HGET H M, HMGET H M M M, HGETALL H, HKEYS H, HVALS H, HDEL H M, HINCRBY H M B,
    HINCRBYFLOAT H M F, HRANDFIELD none 1 WITHVALUES, HGETDEL H FIELDS 2 M M, HPERSIST H FIELDS 1 M, HSCAN H 0,
    LPUSH L M M, RPUSH L M, LPOP L, RPOP L N, LRANGE L 0 -1, LINDEX L N, LSET L N M, LREM L 0 M, LMOVE L L LEFT RIGHT,
    LPOS L M COUNT 0, LMPOP 2 L L LEFT, LTRIM L 0 N, LINSERT L BEFORE M M,
    SADD T N N, SREM T N, SMEMBERS T, SMISMEMBER T N N, SINTER T T, SCARD T, SUNIONSTORE T T T, SMOVE T T N, SPOP none, SPOP none 2,
    ZADD Z F M F M, ZADD Z inf M, ZADD Z NX INCR F M, ZADD Z XX CH F M, ZINCRBY Z F M, ZSCORE Z M, ZMSCORE Z M M, ZRANK Z M,
    ZRANK Z M WITHSCORE, ZRANGE Z 0 -1, ZRANGE Z 0 -1 WITHSCORES, ZREVRANGEBYSCORE Z inf -inf WITHSCORES, ZPOPMIN Z, ZPOPMAX Z N,
    ZMPOP 2 Z Z MIN COUNT 2, ZUNION 2 Z Z WITHSCORES, ZDIFF 1 Z, ZINTERSTORE Z 2 Z Z, ZREM Z M, ZRANDMEMBER none 1 WITHSCORES,
    XADD X I M M, XADD X NOMKSTREAM I M N, XRANGE X - +, XRANGE X - + COUNT 0, XLEN X, XTRIM X MAXLEN N, XREAD STREAMS X X 0 0,
    XGROUP CREATE X g 0, XREADGROUP GROUP g c STREAMS X >, XREADGROUP GROUP g c STREAMS X 0, XACK X g I, XINFO GROUPS X,
    GEOADD G F F M, GEOPOS G M M, GEODIST G M M, GEOHASH G M M, GEOSEARCH G FROMLONLAT 1 1 BYRADIUS 5000 km ASC WITHDIST,
    VADD v VALUES 2 1 F M, VCARD v, VISMEMBER v M, VREM v M,
    PING, ECHO M, PUBLISH c M, NOSUCH K, GET, SET S, SET S M EX never";

const SCRIPTS: [&str; 6] = [
    "return redis.call('INCR', KEYS[1])",
    "return {redis.pcall('GET', KEYS[1]), ARGV[1], false, true, 1.5}",
    "redis.call('DEL', KEYS[1]) return redis.error_reply('POOR')",
    "return {map = {a = {double = 0.25}}}",
    "return {set = {a = true}}",
    "return nil",
];

fn command(random: &mut Rng, stream_id: &mut u64) -> Cmd {
    let mut command = Cmd::new();
    if random.u8(..20) == 0 {
        return command
            .arg("EVAL")
            .arg(random.choice(SCRIPTS))
            .arg(1)
            .arg("s1")
            .arg(b"\0\xff")
            .take();
    }
    let lines: Vec<_> = COMMANDS.split(',').collect();
    for word in lines[random.usize(..lines.len())].split_whitespace() {
        match word {
            "S" | "H" | "L" | "T" | "Z" | "X" | "G" if random.u8(..12) > 0 => {
                command.arg(format!("{}{}", word.to_lowercase(), random.u8(..2)))
            }
            "K" | "S" | "H" | "L" | "T" | "Z" | "X" | "G" => command.arg(format!(
                "{}{}",
                random.choice("shltzx".chars().collect::<Vec<_>>()).unwrap(),
                random.u8(..2)
            )),
            "N" => command.arg(random.u8(..5)),
            "B" => command.arg(random.choice([i64::MAX - 2, (1 << 53) + 1, i64::MIN + 9, 7])),
            "F" => command.arg(random.choice(["0.1", "2", "1.5", "33.333333333333336"])),
            "M" => command.arg(random.choice([&b"a"[..], b"b", b"", b"12", b"\r\n\xff"])),
            "I" => {
                *stream_id += 1;
                command.arg(format!("{stream_id}-1"))
            }
            word => command.arg(word),
        };
    }
    command
}

fn seen(op: Operation<'_>, words_errors_alike: bool) -> String {
    let name = op.arguments().next().unwrap();
    let value = op.reply().map(|reply| reply.to_value());
    let error = op.failure().map(|failure| match name {
        b"EVAL" if !words_errors_alike => failure.code().into(),
        _ => failure.message(),
    });
    format!("{:?} {:?} {value:?} {error:?}", op.verdict(), op.group_verdict())
}

fn data(server: &Server) -> Vec<(String, Value)> {
    let mut keys: Vec<String> = server.query("KEYS ?");
    keys.extend(server.query::<Vec<String>>("KEYS ??"));
    keys.sort();
    let contents = |key: String| {
        // A stream's dump holds the times of its deliveries, and a vector set's its random graph.
        let line = match server.query::<String>(&format!("TYPE {key}")).as_str() {
            "stream" => format!("XRANGE {key} - +"),
            "vectorset" => format!("VCARD {key}"),
            _ => format!("DUMP {key}"),
        };
        (key, server.query(&line))
    };
    keys.into_iter().map(contents).collect()
}

#[tokio::test]
async fn random_commands_give_the_same_replies_and_data_bare_and_in_a_session() {
    for (seed, protocol) in [(1, ProtocolVersion::RESP2), (2, ProtocolVersion::RESP3)] {
        let (one, other) = (Server::start(), Server::start());
        let bare = Client::builder(one.url()).protocol(protocol).connect().await.unwrap();
        let guarded =
            in_session(Client::builder(other.url())).protocol(protocol).connect().await.unwrap();
        let (mut random, mut stream_id, is_recent) =
            (Rng::with_seed(seed), 0, one.is_at_least(7, 0));
        for _ in 0..600 {
            let mut batch = Batch::new();
            for _ in 0..random.usize(1..16) {
                if random.u8(..8) > 0 {
                    batch.push(command(&mut random, &mut stream_id));
                    continue;
                }
                let mut group = redis::pipe();
                (0..random.u8(1..5))
                    .for_each(|_| _ = group.add_command(command(&mut random, &mut stream_id)));
                batch.push_group(group);
            }
            let (expected, found) = tokio::join!(bare.run(&batch), guarded.run(&batch));
            for (expected, found) in expected.iter().zip(&found) {
                let words: Vec<_> =
                    expected.arguments().map(|word| word.escape_ascii().to_string()).collect();
                assert_eq!(
                    seen(found, is_recent),
                    seen(expected, is_recent),
                    "{protocol:?} {words:?}"
                );
            }
        }
        assert_eq!(data(&other), data(&one));
        assert!(other.calls("evalsha") > 600);
    }
}
