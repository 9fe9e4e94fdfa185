use std::io::IoSlice;
use std::time::Instant;

use bytes::BytesMut;
use futures_util::FutureExt;
use proptest::prelude::*;

use super::in_flight::{InFlight, SegmentProgress};
use super::pending::stopping_point;
use super::{Pending, Request, Window};
use crate::resp::{Arguments, Scanner, encode_string};
use crate::verdict::Cause;

#[derive(Clone, Debug)]
enum Step {
    Submit(usize),
    Write(usize),
    Read(usize),
    Withdraw(usize),
}

/// The state machine, and a server that echoes each whole command that it was given.
struct Rig {
    flight: InFlight,
    segments: Vec<(Vec<String>, Pending)>,
    unparsed: Vec<u8>,
    seen: Vec<String>,
    unread: Vec<u8>,
    buffer: BytesMut,
}

impl Rig {
    fn step(&mut self, step: &Step) {
        match *step {
            Step::Submit(commands) => {
                let names: Vec<_> =
                    (0..commands).map(|n| format!("{}.{n}", self.segments.len())).collect();
                let mut request = Request::default();
                names.iter().for_each(|name| request.push(["ECHO", name]));
                let (entry, pending) = SegmentProgress::new(request.into());
                self.flight.push(entry, Instant::now());
                self.segments.push((names, pending));
            }
            Step::Write(limit) if self.flight.wants_to_write() => {
                let mut slices = [IoSlice::new(&[]); 3];
                let used = self.flight.claim(&mut slices);
                let bytes: Vec<u8> =
                    slices[..used].iter().flat_map(|s| s.iter().copied()).take(limit).collect();
                self.flight.wrote(bytes.len());
                self.unparsed.extend(bytes);
                while let Some(frame) = Scanner::new(usize::MAX).scan(&self.unparsed).unwrap() {
                    let name = Arguments::new(&self.unparsed).get(1).unwrap();
                    encode_string(&mut self.unread, name);
                    self.seen.push(String::from_utf8(name.to_vec()).unwrap());
                    self.unparsed.drain(..frame.len);
                }
            }
            Step::Read(limit) => {
                self.buffer.extend(self.unread.drain(..limit.min(self.unread.len())));
                self.flight.received(&mut self.buffer, Instant::now()).unwrap();
            }
            Step::Withdraw(index) if index < self.segments.len() => {
                self.segments[index].1.withdraw()
            }
            Step::Write(_) | Step::Withdraw(_) => {}
        }
    }
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        2 => (1..4_usize).prop_map(Step::Submit),
        4 => (0..90_usize).prop_map(Step::Write),
        4 => (0..40_usize).prop_map(Step::Read),
        1 => (0..8_usize).prop_map(Step::Withdraw),
    ]
}

proptest! {
    #![proptest_config(crate::seeded(1024))]

    #[test]
    fn deliveries_tell_exactly_what_the_server_saw(
        steps in proptest::collection::vec(step(), 0..60),
        window in 3..8_usize,
    ) {
        let mut rig = Rig {
            flight: InFlight::new(Window { commands: window, bytes: 1 << 20 }, 1 << 20),
            segments: Vec::new(),
            unparsed: Vec::new(),
            seen: Vec::new(),
            unread: Vec::new(),
            buffer: BytesMut::new(),
        };
        steps.iter().for_each(|step| rig.step(step));
        rig.flight.close(&mut rig.buffer, &Cause::Closed.into());
        let (mut sent, mut in_doubt) = (Vec::new(), 0);
        for (names, pending) in rig.segments {
            let delivery = pending.now_or_never().unwrap();
            let replies: Vec<_> = delivery.replies().map(|reply| reply.as_str().unwrap()).collect();
            prop_assert_eq!(&replies, &names[..replies.len()]);
            prop_assert!(delivery.error.is_some() || replies.len() == names.len());
            in_doubt += delivery.sent - replies.len();
            sent.extend_from_slice(&names[..delivery.sent]);
        }
        prop_assert_eq!(sent, rig.seen);
        prop_assert!(in_doubt <= window);
    }
}

#[test]
fn writing_never_stops_inside_a_multi_or_behind_asking() {
    let mut request = Request::default();
    for command in ["PING", "ASKING", "MULTI", "PING", "EXEC", "PING"] {
        request.push([command]);
    }
    let commands = |offset| stopping_point(&request.wire, offset).1;
    assert_eq!([0, 1, 14, 15, 30, 45].map(commands), [0, 1, 1, 5, 5, 5]);
}

#[test]
fn a_reply_to_nothing_is_a_protocol_error() {
    let mut flight = InFlight::new(Window { commands: 1, bytes: 1 }, 1 << 20);
    let mut buffer = BytesMut::from(&b">1\r\n+push\r\n"[..]);
    assert!(flight.received(&mut buffer, Instant::now()).is_ok());
    buffer.extend_from_slice(b"+OK\r\n");
    assert_eq!(flight.received(&mut buffer, Instant::now()).unwrap_err().cause(), Cause::Protocol);
}

/// What two segments of one command each are given, if both are sent and `replies` arrive at once.
fn two_segments_given(replies: &[u8]) -> [usize; 2] {
    let mut flight = InFlight::new(Window { commands: 9, bytes: 99 }, 1 << 20);
    let pendings = [(); 2].map(|()| {
        let (entry, pending) = SegmentProgress::new(Request::of(["PING"]).into());
        flight.push(entry, Instant::now());
        pending
    });
    assert!(flight.wants_to_write());
    flight.claim(&mut [IoSlice::new(&[]); 2]);
    flight.wrote(usize::MAX);
    let mut buffer = BytesMut::from(replies);
    if let Err(error) = flight.received(&mut buffer, Instant::now()) {
        flight.close(&mut buffer, &error);
    }
    pendings.map(|pending| pending.now_or_never().unwrap().replies().count())
}

#[test]
fn a_reply_too_many_withholds_every_reply_that_came_with_it() {
    assert_eq!(two_segments_given(b":1\r\n:2\r\n:3\r\n"), [0, 0]);
    assert_eq!(two_segments_given(b":1\r\n:2\r\n>1\r\n+push\r\n>1"), [1, 1]);
    assert_eq!(two_segments_given(b":1\r\n:2\r\n-ERR Protocol error: x\r\n"), [1, 1]);
}
