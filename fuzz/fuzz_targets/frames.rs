//! The splitter finds the same frames however the bytes arrive, and the views agree with it.
#![no_main]

use verdis::Reply;
use verdis::internal::{Splitter, elements, error_line, pushes_in, raw, replies_in};

/// The whole frames, and whether malformed bytes follow them.
fn scan(wire: &[u8], limit: usize, slice: usize) -> (Vec<Vec<u8>>, bool) {
    let (mut splitter, mut frames) = (Splitter::new(limit), Vec::new());
    for bytes in wire.chunks(slice) {
        splitter.buffer().extend_from_slice(bytes);
        loop {
            match splitter.next_frame() {
                Ok(None) => break,
                Ok(Some(frame)) => {
                    assert!((1..=limit).contains(&frame.len()));
                    frames.push(frame.to_vec());
                }
                Err(_) => return (frames, true),
            }
        }
    }
    (frames, false)
}

fn read(reply: Reply<'_>) {
    let is_array = raw(reply).starts_with(b"*") && !reply.is_nil();
    let kinds = [
        reply.is_nil(),
        is_array,
        reply.as_int().is_some(),
        reply.as_bytes().is_some(),
        error_line(reply).is_some(),
    ];
    assert!(kinds.into_iter().filter(|&is| is).count() <= 1);
    if is_array {
        let digits = raw(reply)[1..].iter().take_while(|byte| byte.is_ascii_digit());
        let announced = digits.fold(0, |count, digit| count * 10 + usize::from(digit - b'0'));
        assert_eq!(elements(raw(reply)).count(), announced);
    }
    elements(raw(reply)).for_each(read);
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let [slice, limit, wire @ ..] = data else { return };
    let limit = if *limit < 32 { usize::from(*limit) } else { u32::MAX as usize };
    let whole = scan(wire, limit, usize::MAX);
    assert_eq!(scan(wire, limit, usize::from(*slice % 16) + 1), whole);

    let mut scanned = 0;
    let mut replies = Vec::new();
    for frame in &whole.0 {
        // One reply too many or too few would hand every later one to the wrong caller.
        assert_eq!(replies_in(frame).count(), usize::from(frame[0] != b'>'));
        replies.extend(replies_in(frame));
        pushes_in(frame).into_iter().for_each(read);
        scanned += frame.len();
    }
    assert!(replies_in(&wire[..scanned]).eq(replies.iter().copied()));
    for reply in replies {
        read(reply);
        _ = reply.to_value();
    }
});
