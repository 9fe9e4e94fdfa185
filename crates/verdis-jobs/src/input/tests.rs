use std::io::BufReader;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::{Format, InputError, Reader, quote};

type Commands = Vec<Vec<Vec<u8>>>;

fn read(file: &[u8], buffer: usize) -> Result<Commands, InputError> {
    let mut reader = Reader::new(BufReader::with_capacity(buffer, file), None);
    let mut commands = Vec::new();
    while let Some(record) = reader.next()? {
        commands.push(record.arguments().map(<[u8]>::to_vec).collect());
    }
    Ok(commands)
}

fn write(commands: &Commands, format: Format, line_end: &str, filler: &str) -> Vec<u8> {
    let line = |arguments: &Vec<Vec<u8>>| match format {
        Format::Text => (quote(arguments.iter().map(Vec::as_slice)) + line_end).into_bytes(),
        Format::Resp => verdis::redis::pack_command(arguments),
        Format::Jsonl => (arguments
            .iter()
            .map(|bytes| crate::json::bytes(bytes))
            .collect::<serde_json::Value>()
            .to_string()
            + line_end)
            .into_bytes(),
        Format::Csv | Format::Tsv | Format::Xlsx => unreachable!("a table holds no commands"),
    };
    commands
        .iter()
        .flat_map(|arguments| [filler.as_bytes().to_vec(), line(arguments)].concat())
        .collect()
}

fn commands() -> impl Strategy<Value = Commands> {
    let argument = prop_oneof![
        proptest::collection::vec(any::<u8>(), 0..12),
        "[a-z#*$\"'\\\\ \té\r\n]{0,6}".prop_map(String::into_bytes)
    ];
    proptest::collection::vec(proptest::collection::vec(argument, 1..5), 1..6)
}

proptest! {
    #![proptest_config(Config { cases: 1024, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn every_way_of_saving_gives_the_same_commands(
        commands in commands(),
        format in proptest::sample::select(&[Format::Text, Format::Resp, Format::Jsonl][..]),
        line_end in proptest::sample::select(&["\n", "\r\n", " \t\n"][..]),
        filler in proptest::sample::select(&["", "\u{feff}", "\r\n", "  # it's a note\n\n\t"][..]),
        buffer in 1..200_usize,
        has_last_newline in any::<bool>(),
    ) {
        let file = write(&commands, format, line_end, filler);
        let file = if has_last_newline || format == Format::Resp { &file[..] } else { file.trim_ascii_end() };
        prop_assert_eq!(read(file, buffer), Ok(commands));
    }

    #[test]
    fn a_truncated_resp_file_is_refused_or_ends_between_commands(commands in commands(), at in any::<proptest::sample::Index>()) {
        let file = write(&commands, Format::Resp, "", "");
        let end = at.index(file.len());
        if let Ok(found) = read(&file[..end], 64) {
            prop_assert_eq!(write(&found, Format::Resp, "", "").len(), end);
        }
    }

    #[test]
    fn any_bytes_read_the_same_through_any_buffer(file in "[*$12a\\[\\]{}\"':,\\\\x# \r\n]{0,40}") {
        prop_assert_eq!(read(file.as_bytes(), 1), read(file.as_bytes(), 4096));
    }
}

#[test]
fn quotes_and_escapes_follow_redis_cli() {
    let line = br##"set	a"b c" "\x41\n\q\xzz" 'it\'s \n' "" #fff "#" back\slash"##;
    let expected: [&[u8]; 8] =
        [b"set", b"ab c", b"A\nqxzz", b"it's \\n", b"", b"#fff", b"#", b"back\\slash"];
    assert_eq!(read(line, 64).unwrap(), [expected]);
}

#[test]
fn json_numbers_keep_their_digits() {
    let expected: [&[u8]; 3] = [b"ZADD", b"92233720368547758071", b"1.50"];
    assert_eq!(
        read(br#"{"op": 7, "command": ["ZADD", 92233720368547758071, 1.50]}"#, 64).unwrap(),
        [expected]
    );
}

#[test]
fn bad_input_names_its_line_and_cause() {
    let nested = format!("[{}", "[".repeat(100_000));
    let rows: [(&[u8], u64, &str); 14] = [
        (b"PING\nSET k O'Brien", 2, "single quote"),
        (b"SET k \"open", 1, "double quote"),
        (br#"SET k {"a":1}"#, 1, "closing quote"),
        (b"\nDEL a # note", 2, "lone #"),
        (b"SET a 1\rSET b 2\r", 1, "carriage return"),
        (b"# note\rSET b 2\r", 1, "carriage return"),
        (b"\xff\xfeS\0E\0", 1, "UTF-16"),
        (b"S\0E\0", 1, "UTF-16"),
        (b"*1\r\n$4\r\nPING\r\n*1\r\n$100\r\nabc", 2, "offset 27, 3 bytes into the 100-byte value"),
        (b"*1\n$4\nPING\n", 1, "CRLF"),
        (b"*1\r\n$999999999999\r\n", 1, "512 MiB"),
        (b"*1\r\n$3\r\nGET\r\n$1\r\nk\r\n", 2, "expected `*`"),
        (b"[\"SET\", \"k\", null]", 1, "argument 3"),
        (nested.as_bytes(), 1, "not complete"),
    ];
    for (file, line, cause) in rows {
        let error = read(file, 64).unwrap_err();
        assert!(error.line == line && error.message.contains(cause), "{error:?}");
    }
}

#[test]
fn marks_of_old_systems_are_passed_or_named() {
    assert_eq!(read(b"PING\r\n\x1a", 64), read(b"PING", 64));
    assert_eq!(read(b"[\"PING\"]\r[\"PING\"]\r", 64).unwrap_err().message, super::text::LONE_CR);
}
