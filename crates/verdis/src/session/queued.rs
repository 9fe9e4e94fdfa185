//! Requests, and the other things that a session's queue keeps track of.

use super::key::{CallId, Mark, SessionKey};
use crate::verdict::Error;

/// What became of an item.
#[derive(Clone, Debug)]
pub(crate) enum ItemEnd<'a> {
    /// The replies that it would have got from the server, with those to MULTI and EXEC for a block.
    Replied(&'a [u8]),
    /// With the place of its replies, if the server can still tell whether it applied.
    Unknown(Error, Option<PlaceInCall>),
    NotRun(Error),
}

#[derive(Clone, Debug)]
pub(crate) struct PlaceInCall {
    pub(super) call: Mark,
    /// How many of the call's replies come before the item's.
    pub(super) offset: usize,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum RequestForm {
    /// Items in one script call. `None` until the call has its number, which needs an open session key.
    Call(Option<CallId>),
    /// Items in a call that other sessions share. If it is in doubt, only a question about it is sent.
    Shared,
    /// One item as it is.
    Bare,
}

#[derive(Debug)]
pub(super) struct QueuedRequest {
    pub(super) items: usize,
    pub(super) form: RequestForm,
    /// A copy may have applied, or may still.
    pub(super) is_in_doubt: bool,
}

/// What the next replies answer.
#[derive(Debug)]
pub(super) enum ExpectedReply {
    /// To a command of Verdis's own, such as ASKING or UNWATCH.
    Aside,
    Open(u16, Box<SessionKey>),
    /// Whether the server still has this call, before a WAIT.
    Check(Box<Mark>),
    /// Whether this slot's key stands where it should.
    Look(u16),
    /// To a step in setting a WATCH on the session's key.
    KeyWatch,
    /// Whether the key under that WATCH exists.
    WatchedKey,
    /// To INFO, for the run of the server.
    RunId,
    /// The source of a script in the first item.
    Source,
    /// To a command that shows whether the node serves the keys of the script behind it.
    Probe,
    /// The next request, with this many frames.
    Request {
        frames: usize,
        wrapping: Wrapping,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Wrapping {
    None,
    /// A call between MULTI and EXEC, under the caller's WATCH.
    Commit,
    /// Plain commands between MULTI and EXEC, under a WATCH of the session's key.
    Multi,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum WatchState {
    None,
    Held,
    /// It was set on a connection that is gone.
    Lost,
}

/// How many requests from the front have been sent and wait for their replies, and how many items they hold.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Sent {
    pub(super) requests: usize,
    pub(super) items: usize,
}

/// Why the first request did not end as hoped. It is dealt with once no reply is due any more.
#[derive(Debug)]
pub(super) enum RewindReason {
    /// Something was put right, and it can go again at once.
    Recovered,
    /// It has ended without moving the position, so the calls behind it must go again.
    Ended,
    /// It can go again after a pause, while the budget lasts.
    Passing(Error),
    /// The server will not take its writes, and said so in this line.
    Refused(Vec<u8>),
    /// It cannot go in a MULTI.
    NoMulti,
    /// Scripts are denied, and from now on writes go without.
    Unguarded,
    /// No node serves the first item's slot, so its calls in doubt cannot be settled.
    Unserved(Error),
    /// The key of the first item's slot is gone. If it `is_wiped`, so is all that was done with it.
    KeyGone { is_wiped: bool },
}
