//! One session's part in a shared call.

use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};
use std::time::Instant;

use bytes::Bytes;

use super::SharedCalls;
use crate::connection::lock;
use crate::resp::{Frames, Reply};
use crate::session::item::{Item, SendMode};
use crate::session::queue::Session;
use crate::session::queued::{
    ItemEnd, PlaceInCall, QueuedRequest, RequestForm, RewindReason, WatchState,
};
use crate::session::script_answer::SessionAnswer;
use crate::verdict::Error;

/// A longer pipeline fills a call by itself, and a larger value would hold up the others.
const MAX_COMMANDS: usize = 64;
const MAX_BYTES: usize = 8 << 10;
const CALLS_BEFORE_SHARING: u8 = 3;

/// The writes that one session has handed over.
#[derive(Debug)]
pub(super) struct Share {
    pub(super) items: Vec<Item<()>>,
    stage: Mutex<(Stage, Option<Waker>)>,
}

#[derive(Debug)]
pub(super) enum Stage {
    Waiting,
    Sent(PlaceInCall),
    /// With the call's replies from its own on.
    Applied(PlaceInCall, Bytes),
    NotApplied,
    InDoubt(PlaceInCall),
    /// The session no longer waits for it.
    Left,
}

impl Share {
    pub(super) fn commands(&self) -> usize {
        self.items.iter().map(|item| item.block.unwrap_or(1)).sum()
    }

    /// False if its session has taken it back.
    pub(super) fn send(&self, place: PlaceInCall) -> bool {
        let (stage, _) = &mut *lock(&self.stage);
        let is_wanted = matches!(stage, Stage::Waiting);
        if is_wanted {
            *stage = Stage::Sent(place);
        }
        is_wanted
    }

    pub(super) fn end(&self, end: Stage) {
        let (stage, waker) = &mut *lock(&self.stage);
        *stage = end;
        waker.take().into_iter().for_each(Waker::wake);
    }

    pub(super) fn end_in_doubt(&self) {
        self.end_sent(Stage::InDoubt);
    }

    /// False if its session has left, and may ask the server for these replies later.
    pub(super) fn end_applied(&self, replies: Bytes) -> bool {
        self.end_sent(|place| Stage::Applied(place, replies))
    }

    fn end_sent(&self, end: impl FnOnce(PlaceInCall) -> Stage) -> bool {
        let (stage, waker) = &mut *lock(&self.stage);
        let Stage::Sent(place) = std::mem::replace(stage, Stage::Left) else { return false };
        *stage = end(place);
        waker.take().into_iter().for_each(Waker::wake);
        true
    }
}

/// What a session knows of shared calls.
#[derive(Debug, Default)]
pub(in crate::session) struct Sharing {
    pub(in crate::session) calls: Option<Arc<SharedCalls>>,
    /// Its driver can give it shared calls, and its login is the one that its setup shows.
    pub(in crate::session) is_possible: bool,
    /// How many calls of its own have applied on this connection, with this login. Without one, a client
    /// that lacks the password could write through a connection that was made before there was one.
    pub(in crate::session) own_calls: u8,
    /// The run of the server that its own connection leads to. One address can lead to several servers.
    pub(in crate::session) run_id: Option<Bytes>,
    /// The first request, while it is with the shared calls.
    share: Option<Arc<Share>>,
    /// Where the first request's replies are, if it has come back in doubt.
    pub(in crate::session) in_doubt: Option<PlaceInCall>,
}

impl Sharing {
    pub(in crate::session) fn is_away(&self) -> bool {
        self.share.is_some()
    }

    /// The connection or its settings have changed.
    pub(in crate::session) fn reset(&mut self) {
        self.calls = None;
        self.own_calls = 0;
        self.run_id = None;
    }

    /// The connection's login or settings are no longer known.
    pub(in crate::session) fn end(&mut self) {
        self.reset();
        self.is_possible = false;
    }

    /// Whether to ask for the server's run along with the next call. A short connection is spared that.
    pub(in crate::session) fn wants_run_id(&mut self) -> bool {
        let is_due = self.is_possible && self.own_calls == CALLS_BEFORE_SHARING;
        self.own_calls += u8::from(is_due);
        is_due
    }

    pub(in crate::session) fn own_call_applied(&mut self) {
        self.own_calls += u8::from(self.own_calls < CALLS_BEFORE_SHARING);
    }

    /// Ready once the first request has come back.
    pub(in crate::session) fn poll(&self, context: &mut Context<'_>) -> Poll<()> {
        let Some(share) = &self.share else { return Poll::Pending };
        let (stage, waker) = &mut *lock(&share.stage);
        if !matches!(stage, Stage::Waiting | Stage::Sent(_)) {
            return Poll::Ready(());
        }
        *waker = Some(context.waker().clone());
        Poll::Pending
    }
}

impl<T> Session<T> {
    /// Hands all items to the shared calls, if they can go there. Nothing may be packed or due.
    pub(in crate::session) fn share(&mut self, now: Instant) -> bool {
        let Some(calls) = &self.sharing.calls else { return false };
        let can_share = |item: &Item<T>| {
            item.is_simple && item.way == SendMode::Guarded && !item.is_watched && !item.in_multi
        };
        let is_calm = self.budget.is_none() && self.given_up.is_empty();
        let is_plain = self.watch == WatchState::None && !self.is_tracking && !self.wait.is_used;
        if !(is_calm && is_plain && self.dialect.declares_keys)
            || self.queued_bytes > MAX_BYTES
            || self.items.iter().map(|item| item.block.unwrap_or(1)).sum::<usize>() > MAX_COMMANDS
            || !self.items.iter().all(can_share)
            || !calls.takes_from(self.next_id, now)
        {
            return false;
        }
        let copy = |item: &mut Item<T>| {
            item.attempts += 1;
            let copy = Item::with_way((), 0, item.wire.clone(), SendMode::Guarded);
            Item { block: item.block, is_simple: true, ..copy }
        };
        let items = self.items.iter_mut().map(copy).collect();
        let share = Arc::new(Share { items, stage: Mutex::new((Stage::Waiting, None)) });
        calls.add(share.clone());
        self.sharing.share = Some(share);
        self.packed = self.items.len();
        let form = RequestForm::Shared;
        self.requests.push_back(QueuedRequest { items: self.packed, form, is_in_doubt: false });
        true
    }

    /// Takes the first request back from the shared calls, if they are done with it or it `cannot_wait`.
    pub(in crate::session) fn take_share_back(
        &mut self,
        cannot_wait: bool,
        done: &mut impl FnMut(T, u32, ItemEnd<'_>),
    ) {
        let Some(share) = &self.sharing.share else { return };
        let stage = {
            let (stage, _) = &mut *lock(&share.stage);
            if !cannot_wait && matches!(stage, Stage::Waiting | Stage::Sent(_)) {
                return;
            }
            std::mem::replace(stage, Stage::Left)
        };
        self.sharing.share = None;
        match stage {
            Stage::Applied(place, replies) => {
                self.counts.shared += self.packed as u64;
                self.applied(Frames::new(&replies), 0, false, done);
                self.wait.add_shared(place.call);
            }
            Stage::Sent(place) | Stage::InDoubt(place) => {
                self.requests[0].is_in_doubt = true;
                self.sharing.in_doubt = Some(place);
            }
            Stage::Waiting | Stage::NotApplied | Stage::Left => {
                self.items.range_mut(..self.packed).for_each(|item| item.attempts -= 1);
                self.requests[0].form = RequestForm::Call(None);
            }
        }
    }

    /// Takes the server's word on a shared call in doubt, whose key is closed by now.
    pub(in crate::session) fn settle_replied(
        &mut self,
        reply: Reply<'_>,
        now: Instant,
        done: &mut impl FnMut(T, u32, ItemEnd<'_>),
    ) -> Option<RewindReason> {
        let PlaceInCall { call, offset } = self.sharing.in_doubt.clone()?;
        match SessionAnswer::parse(reply) {
            SessionAnswer::Applied { mut replies, .. } => {
                replies.by_ref().take(offset).for_each(drop);
                self.applied(replies, 0, true, done);
                self.wait.add_shared(call);
                None
            }
            SessionAnswer::Gap(_) => {
                self.requests[0].form = RequestForm::Call(None);
                self.requests[0].is_in_doubt = false;
                Some(RewindReason::Recovered)
            }
            SessionAnswer::Gone(server) => {
                Some(RewindReason::KeyGone { is_wiped: call.is_wiped(server, now) })
            }
            SessionAnswer::Refused(line) => self.refused(line, true, now),
            _ => Some(RewindReason::Passing(Error::unexpected("the session's script"))),
        }
    }
}
