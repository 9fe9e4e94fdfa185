//! Reads MONITOR's lines and keyspace events. No I/O.

use std::time::{Duration, SystemTime};

use crate::resp::{Arguments, Reply, encode_header, encode_string, integer, unquote};

/// A command that the server ran, as MONITOR shows it.
pub struct SeenCommand {
    /// By the server's clock.
    pub time: SystemTime,
    /// The database that it ran in.
    pub database: i64,
    /// The client's `host:port`; `lua` inside a script, and `unix:<path>` for all clients of a socket.
    pub client: String,
    wire: Vec<u8>,
}

impl SeenCommand {
    /// `1339518083.107412 [0 127.0.0.1:60866] "get" "k"`
    pub fn parse(line: &[u8]) -> Option<Self> {
        let end = memchr::memmem::find(line, b"] \"")?;
        let (time, origin) = str::from_utf8(&line[..end]).ok()?.split_once(" [")?;
        let ((seconds, micros), (database, client)) =
            (time.split_once('.')?, origin.split_once(' ')?);
        let time = Duration::from_secs(seconds.parse().ok()?)
            .checked_add(Duration::from_micros(micros.parse().ok()?))?;
        let (mut strings, mut count) = (Vec::with_capacity(line.len()), 0);
        let (mut quoted, mut at) = (line[end + 1..].to_vec(), 0);
        while at < quoted.len() {
            let open = quoted[at..].starts_with(b" \"").then_some(at + 1)?;
            let end;
            (end, at) = unquote(&mut quoted, open)?;
            encode_string(&mut strings, &quoted[open..end]);
            count += 1;
        }
        let mut wire = Vec::with_capacity(strings.len() + 16);
        encode_header(&mut wire, b'*', count);
        wire.append(&mut strings);
        Some(Self {
            time: SystemTime::UNIX_EPOCH.checked_add(time)?,
            database: database.parse().ok()?,
            client: client.to_owned(),
            wire,
        })
    }

    /// Its name and arguments.
    pub fn arguments(&self) -> Arguments<'_> {
        Arguments::new(&self.wire)
    }
}

/// A keyspace event. It comes just before the command that caused it.
pub struct KeyEvent {
    /// The key's database.
    pub database: i64,
    /// The key that changed.
    pub key: Vec<u8>,
    /// Such as `set`, `expired` or `evicted`.
    pub name: String,
}

impl KeyEvent {
    /// `pmessage`, the pattern, `__keyspace@0__:key` and the event; or `__keyevent@0__:event` and the key.
    pub fn parse(message: &[u8]) -> Option<Self> {
        let mut parts = Reply::new(message).elements().skip(2).map(Reply::as_bytes);
        let (channel, payload) = (parts.next()??, parts.next()??);
        let end = memchr::memmem::find(channel, b"__:")?;
        let (kind, database) = channel[..end].split_at_checked(b"__keyspace@".len())?;
        let subject = &channel[end + 3..];
        let (key, name) =
            if kind == b"__keyspace@" { (subject, payload) } else { (payload, subject) };
        Some(Self {
            database: integer(database)?,
            key: key.to_vec(),
            name: String::from_utf8_lossy(name).into_owned(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quotes_escapes_and_addresses_are_read() {
        let seen =
            SeenCommand::parse(br#"1.000002 [3 [::1]:5] "set" "a] \"b\\" "" "\xff\n\a""#).unwrap();
        let expected: [&[u8]; 4] = [b"set", b"a] \"b\\", b"", b"\xff\n\x07"];
        assert!(seen.arguments().eq(expected));
        assert_eq!((seen.database, &*seen.client), (3, "[::1]:5"));
        assert!(
            [&b"OK"[..], br#"1.0 [0 lua] "open"#, br#"1.0 [0 lua] "a\"#]
                .iter()
                .all(|line| SeenCommand::parse(line).is_none())
        );
    }
}
