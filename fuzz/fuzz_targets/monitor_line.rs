//! No MONITOR line or keyspace event panics, and what the server quotes reads back as the same bytes.
#![no_main]

use verdis::internal::{KeyEvent, SeenCommand};

/// The line that the server would show for this command.
fn show(arguments: &[&[u8]]) -> Vec<u8> {
    let mut line = b"1339518083.107412 [3 [::1]:60866]".to_vec();
    for argument in arguments {
        line.extend(b" \"");
        for &byte in *argument {
            match byte {
                b'\'' => line.push(byte),
                0x07 => line.extend(b"\\a"),
                0x08 => line.extend(b"\\b"),
                _ => line.extend(byte.escape_ascii()),
            }
        }
        line.push(b'"');
    }
    line
}

fn event(channel: &[u8], payload: &[u8]) -> Option<KeyEvent> {
    KeyEvent::parse(&redis::cmd("pmessage").arg("*").arg(channel).arg(payload).get_packed_command())
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    if let Some(seen) = SeenCommand::parse(data) {
        assert_eq!(seen.arguments().count(), seen.arguments().len());
    }
    _ = event(data, b"set");

    let arguments: Vec<_> = data.split(|&byte| byte == 0xfe).collect();
    let seen = SeenCommand::parse(&show(&arguments)).unwrap();
    assert!(seen.arguments().eq(arguments));
    assert_eq!((seen.database, &*seen.client), (3, "[::1]:60866"));

    let by_key = event(&[b"__keyspace@3__:", data].concat(), b"set").unwrap();
    let by_name = event(b"__keyevent@3__:set", data).unwrap();
    for event in [by_key, by_name] {
        assert_eq!((event.database, &*event.key, &*event.name), (3, data, "set"));
    }
});
