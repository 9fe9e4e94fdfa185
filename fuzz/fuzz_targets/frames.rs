//! The scanner finds the same frames however the bytes arrive, and the views agree with it.
#![no_main]

#[allow(dead_code, unused_imports)]
#[path = "../../crates/verdis/src/resp/mod.rs"]
mod resp;

use resp::{Frames, Reply, Scanner};

/// The whole frames, each with whether it is a push, and whether malformed bytes follow them.
fn scan(wire: &[u8], limit: usize, slice: usize) -> (Vec<(&[u8], bool)>, bool) {
    let (mut scanner, mut frames, mut start) = (Scanner::new(limit), Vec::new(), 0);
    for end in (0..wire.len()).step_by(slice).chain([wire.len()]) {
        loop {
            match scanner.scan(&wire[start..end]) {
                Ok(None) => break,
                Ok(Some(frame)) => {
                    assert!((1..=limit).contains(&frame.len));
                    frames.push((&wire[start..start + frame.len], frame.is_push));
                    start += frame.len;
                }
                Err(_) => return (frames, true),
            }
        }
    }
    (frames, false)
}

fn read(reply: Reply<'_>) {
    let kinds = [
        reply.is_nil(),
        reply.is_array(),
        reply.as_int().is_some(),
        reply.as_bytes().is_some(),
        reply.as_error().is_some(),
    ];
    assert!(kinds.into_iter().filter(|&is| is).count() <= 1);
    if reply.is_array() {
        assert_eq!(reply.elements().count(), resp::split_header(reply.raw()).0);
    }
    reply.elements().for_each(read);
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let [slice, limit, wire @ ..] = data else { return };
    let limit = if *limit < 32 { usize::from(*limit) } else { u32::MAX as usize };
    let whole = scan(wire, limit, usize::MAX);
    assert_eq!(scan(wire, limit, usize::from(*slice % 16) + 1), whole);

    let mut scanned = 0;
    let mut replies = Vec::new();
    for (frame, is_push) in whole.0 {
        // One reply too many or too few would hand every later one to the wrong caller.
        assert_eq!(Frames::new(frame).count(), usize::from(!is_push));
        replies.extend(Frames::new(frame));
        Reply::pushes_in(frame).into_iter().for_each(read);
        scanned += frame.len();
    }
    assert!(Frames::new(&wire[..scanned]).eq(replies.iter().copied()));
    for reply in replies {
        read(reply);
        _ = reply.to_value();
    }
});
