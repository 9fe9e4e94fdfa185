use proptest::prelude::*;
use redis::Value;

use super::scanner::{Frame, Malformed};
use super::*;

fn frame() -> impl Strategy<Value = Vec<u8>> {
    let scalar = prop_oneof![
        any::<i64>().prop_map(|n| format!(":{n}\r\n").into_bytes()),
        "[a-z ]{0,40}".prop_map(|text| format!("+{text}\r\n").into_bytes()),
        "[a-z]{1,40}".prop_map(|text| format!("-ERR {text}\r\n").into_bytes()),
        proptest::collection::vec(any::<u8>(), 0..120).prop_map(|bytes| {
            let mut wire = Vec::new();
            encode_string(&mut wire, &bytes);
            wire
        }),
        proptest::sample::select(
            &["$-1\r\n", "*-1\r\n", "_\r\n", "#t\r\n", ",1.5\r\n", "(99\r\n", "=5\r\ntxt:a\r\n"][..]
        )
        .prop_map(|text| text.as_bytes().to_vec()),
    ];
    scalar.prop_recursive(4, 32, 5, |inner| {
        (proptest::collection::vec(inner, 0..5), 0..3_usize).prop_map(|(mut items, kind)| {
            let per_entry = if kind == 2 { 2 } else { 1 };
            items.truncate(items.len() / per_entry * per_entry);
            let mut wire = Vec::new();
            encode_header(&mut wire, b"*~%"[kind], items.len() / per_entry);
            wire.extend(items.concat());
            wire
        })
    })
}

fn scan(bytes: &[u8]) -> Result<Option<Frame>, Malformed> {
    Scanner::new(4 << 20).scan(bytes)
}

proptest! {
    #![proptest_config(crate::seeded(512))]

    #[test]
    fn frames_end_at_the_same_byte_however_they_arrive(
        frames in proptest::collection::vec(frame(), 1..5),
        slice in 1..40_usize,
    ) {
        let wire = frames.concat();
        let mut scanner = Scanner::new(1 << 20);
        let (mut start, mut found) = (0, Vec::new());
        for end in (0..wire.len()).step_by(slice).chain([wire.len()]) {
            while let Some(frame) = scanner.scan(&wire[start..end]).unwrap() {
                found.push(wire[start..start + frame.len].to_vec());
                start += frame.len;
            }
        }
        prop_assert_eq!(&found, &frames);
        let viewed: Vec<_> = Frames::new(&wire).map(|reply| reply.raw().to_vec()).collect();
        prop_assert_eq!(viewed, frames);
    }

    #[test]
    fn values_match_those_of_redis_rs(wire in frame()) {
        prop_assert_eq!(Reply::new(&wire).to_value(), redis::parse_redis_value(&wire).unwrap());
    }

    #[test]
    fn the_view_agrees_with_the_scanner_on_damaged_frames(
        mut wire in frame(),
        at in any::<proptest::sample::Index>(),
        byte in proptest::sample::select(&b"*$%|>-:019\r\n_"[..]),
    ) {
        let at = at.index(wire.len());
        wire[at] = byte;
        if let Ok(Some(Frame { len, is_push: false })) = scan(&wire) {
            let replies: Vec<_> = Frames::new(&wire[..len]).collect();
            prop_assert_eq!(replies.len(), 1);
            let _ = replies[0].to_value();
        }
    }

    #[test]
    fn arguments_survive_encoding(
        arguments in proptest::collection::vec(proptest::collection::vec(any::<u8>(), 0..150), 0..12),
    ) {
        let mut wire = Vec::new();
        encode(&mut wire, &arguments);
        prop_assert_eq!(&wire, &redis::pack_command(&arguments));
        prop_assert_eq!(Arguments::new(&wire).collect::<Vec<_>>(), arguments);
    }
}

#[test]
fn a_push_inside_an_array_is_not_an_element() {
    let wire = b"*2\r\n_\r\n>2\r\n$10\r\ninvalidate\r\n*1\r\n$1\r\nk\r\n:7\r\n";
    assert_eq!(scan(wire), Ok(Some(Frame { len: wire.len(), is_push: false })));
    assert_eq!(Reply::new(wire).to_value(), Value::Array(vec![Value::Nil, Value::Int(7)]));
    assert_eq!(Reply::pushes_in(wire).len(), 1);
}

#[test]
fn an_attribute_belongs_to_the_reply_behind_it() {
    let wire = b"|1\r\n+a\r\n+b\r\n:7\r\n";
    assert_eq!(scan(wire), Ok(Some(Frame { len: wire.len(), is_push: false })));
    assert_eq!(Frames::new(wire).map(Reply::as_int).collect::<Vec<_>>(), [Some(7)]);
}

#[test]
fn limits_are_refused_from_the_header_alone() {
    assert_eq!(scan(b"$5000000\r\n"), Err(Malformed::TooLarge));
    assert_eq!(scan(b"*99999999999999999999"), Err(Malformed::TooLarge));
    assert_eq!(scan(&b"*1\r\n".repeat(101)), Err(Malformed::TooDeep));
    assert_eq!(scan(&vec![b'+'; 2 << 20]), Err(Malformed::TooLarge));
    for bad in ["HTTP/1.1", ":x\r\n", "$1\r\nab\r\n", "+a\n", "$-2\r\n", "*\r\n"] {
        assert_eq!(scan(bad.as_bytes()), Err(Malformed::Syntax), "{bad:?}");
    }
}

#[test]
fn nils_count_towards_the_size_limit() {
    let wire = b"*3\r\n$-1\r\n$-1\r\n$-1\r\n";
    assert_eq!(Scanner::new(wire.len() - 1).scan(wire), Err(Malformed::TooLarge));
    assert!(matches!(Scanner::new(wire.len()).scan(wire), Ok(Some(_))));
}
