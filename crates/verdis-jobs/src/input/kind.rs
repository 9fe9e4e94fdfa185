//! Tells when a file is of another kind than it is read as, and what to do with it.

/// How many of a file's first lines are looked at.
const SAMPLE_LINES: usize = 20;

pub(super) const SNAPSHOT: &str = "it holds a binary RDB snapshot, and not commands; start a server on it, and for a file of commands run `CONFIG SET aof-use-rdb-preamble no` and `CONFIG SET appendonly yes` there, then BGREWRITEAOF";
pub(super) const UTF_16: &str =
    "the file is UTF-16; save it as UTF-8, or convert it with `iconv -f UTF-16 -t UTF-8`";
const TABLE: &str = "this is a table, and not a file of commands; say what to send for each row, as in --command 'HSET user:{{id}} name {{name}}'";
const OBJECTS: &str = r#"this is a table of JSON objects; say what to send for each, as in --command 'HSET user:{{id}} name {{name}}', or write commands as {"op": "id", "command": ["SET", "k", "v"]}"#;
const MONITOR: &str = r#"this is a MONITOR log; take its commands with `grep -v ' lua] ' | sed -n 's/^[0-9.]* \[[0-9]* [^ ]*\] //p'`, after choosing one database's lines"#;
const SPELLED_OUT: &str = r"its line ends are spelled out as the text \r\n; write real ones, as printf does and echo does not, or convert the file with `perl -pe 's/\\r\\n/\r\n/g'`";
const TRANSCRIPT: &str = "this is a transcript of redis-cli, with prompts and replies; take its commands with `sed -n 's/^[^ ]*> //p'`";
const MANIFEST: &str =
    "this is the manifest of an append-only folder; name that folder in place of the file";

/// Why a file that starts with `head` is no text at all.
pub(crate) fn binary(head: &[u8]) -> Option<&'static str> {
    Some(match head {
        _ if super::aof::is_snapshot(head) => SNAPSHOT,
        [0x1f, 0x8b, ..] => "the file is compressed with gzip; pipe it in with `gzip -dc`",
        [0x28, 0xb5, 0x2f, 0xfd, ..] => {
            "the file is compressed with zstd; pipe it in with `zstd -dc`"
        }
        [0xfd, b'7', b'z', b'X', b'Z', ..] => {
            "the file is compressed with xz; pipe it in with `xz -dc`"
        }
        [b'P', b'K', 3, 4, ..] | [0xd0, 0xcf, 0x11, 0xe0, ..] => {
            "this is a spreadsheet or a ZIP archive; a spreadsheet needs --command, and must be saved as CSV UTF-8, or as .xlsx without a password"
        }
        [0xff, 0xfe, ..]
        | [0xfe, 0xff, ..]
        | [0, 1..=255, 0, ..]
        | [1..=255, 0, 1..=255, 0, ..] => UTF_16,
        _ if is_binary(head) => {
            "the file is binary, and not text; export it as commands or as a table, or load a DUMP payload with RESTORE"
        }
        _ => return None,
    })
}

/// Only the first word counts, since a value may hold any bytes.
fn is_binary(head: &[u8]) -> bool {
    let mut word = head.iter().take_while(|byte| !byte.is_ascii_whitespace());
    head.starts_with(b"SQLite format 3\0") || word.any(|byte| *byte < 0x1a)
}

/// Why a text that starts with `head` is no command file. `is_named_table` if its extension says so.
pub(super) fn other_text(head: &[u8], is_named_table: bool) -> Option<&'static str> {
    let head = String::from_utf8_lossy(head.strip_prefix(super::BOM).unwrap_or(head));
    let lines =
        head.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#'));
    let lines: Vec<_> = lines.take(SAMPLE_LINES).collect();
    let first = *lines.first()?;
    let most =
        |test: fn(&str) -> bool| 2 * lines.iter().filter(|line| test(line)).count() > lines.len();
    let is_array = |line: &str| line.starts_with('*');
    Some(match () {
        () if is_array(first)
            && first[1..].trim_start_matches(char::is_numeric).starts_with(r"\r\n") =>
        {
            SPELLED_OUT
        }
        // The lines of RESP are values, which can look like anything.
        () if lines.iter().any(|line| is_array(line) && line[1..].parse::<u32>().is_ok()) => {
            return None;
        }
        () if lines.iter().take(2).any(|line| is_monitor_line(line)) => MONITOR,
        () if most(|line| line.ends_with(r"\r\n")) => SPELLED_OUT,
        () if super::aof::is_manifest(first) => MANIFEST,
        () if first
            .split(' ')
            .next()
            .is_some_and(|word| word.contains(':') && word.ends_with('>')) =>
        {
            TRANSCRIPT
        }
        () if most(is_data_object) => OBJECTS,
        () if first.starts_with(['[', '{']) => return None,
        () if most(is_table_row) || (is_named_table && !starts_with_command(first.as_bytes())) => {
            TABLE
        }
        () => return None,
    })
}

/// As in `1339518083.107412 [0 127.0.0.1:60866] "keys" "*"`.
fn is_monitor_line(line: &str) -> bool {
    line.split_once(" [")
        .is_some_and(|(time, rest)| time.parse::<f64>().is_ok() && rest.contains("] \""))
}

fn is_data_object(line: &str) -> bool {
    serde_json::from_str::<serde_json::Map<_, _>>(line)
        .is_ok_and(|object| !object.keys().any(|name| name.eq_ignore_ascii_case("command")))
}

fn is_table_row(line: &str) -> bool {
    line.contains([',', ';', '\t', '|']) && !starts_with_command(line.as_bytes())
}

pub(crate) fn first_word(line: &[u8]) -> &[u8] {
    line.trim_ascii_start().split(u8::is_ascii_whitespace).next().unwrap_or_default()
}

/// Whether its first word is a command of Redis or Valkey, or has the form of a module's.
pub(crate) fn starts_with_command(line: &[u8]) -> bool {
    let word = String::from_utf8_lossy(first_word(line));
    let word = word.strip_prefix('"').and_then(|word| word.strip_suffix('"')).unwrap_or(&word);
    let is_of_module = word.contains('.')
        && word.starts_with(|letter: char| letter.is_ascii_alphabetic())
        && word.chars().all(|letter| letter.is_ascii_alphanumeric() || "._-".contains(letter));
    let mut names = include_str!("command_names.txt").split_ascii_whitespace();
    is_of_module || names.any(|name| name.eq_ignore_ascii_case(word))
}
