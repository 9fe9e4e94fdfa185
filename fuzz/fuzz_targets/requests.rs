//! The proxy finds the same commands however a client's bytes arrive, and passes on only well-formed ones.
#![no_main]

use verdis::internal::{arguments, command};
use verdis_proxy::Requests;

/// The commands, and the error that follows them.
fn read(wire: &[u8], limit: usize, slice: usize) -> (Vec<Vec<u8>>, Option<&'static str>) {
    let (mut requests, mut commands) = (Requests::new(limit), Vec::new());
    for piece in wire.chunks(slice) {
        requests.buffer().extend_from_slice(piece);
        loop {
            match requests.next_command() {
                Ok(Some(command)) => commands.push(command.to_vec()),
                Ok(None) => break,
                Err(why) => return (commands, Some(why)),
            }
        }
        // Only a line with a length may be unfinished beyond the limit.
        assert!(requests.buffer().len() <= limit.saturating_add(22));
    }
    (commands, None)
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let [slice, limit, wire @ ..] = data else { return };
    let limit = if *limit < 64 { usize::from(*limit) + 22 } else { 512 << 20 };
    let whole = read(wire, limit, usize::MAX);
    assert_eq!(read(wire, limit, usize::from(*slice % 16) + 1), whole);

    for found in &whole.0 {
        // Were the server to read these bytes in another way, every later reply would be the wrong one.
        let words: Vec<_> = arguments(found).collect();
        assert!(!words.is_empty() && command(&words) == found);
    }
    assert_eq!(read(&whole.0.concat(), usize::MAX, usize::MAX), (whole.0, None));
});
