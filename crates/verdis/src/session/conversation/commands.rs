//! Turns the client's units into a session's items.

use std::time::Instant;

use bytes::Bytes;

use super::Conversation;
use super::outbox::{Effect, Recipient};
use super::parts::Part;
use super::retries::Replay;
use super::setup::{change_kind, holds_up_later_commands, is_script_flush, is_subcommand};
use super::units::{Block, Unit, is_foreign};
use crate::resp::Arguments;
use crate::session::item::{ComparableError, Item, SendMode};
use crate::session::queued::WatchState;
use crate::session::shape;
use crate::topology::slot_of;
use crate::verdict::{Cause, Error, has_two_replies};

const BAD_DIGEST: &[u8] = b"ERR must be exactly 16 hexadecimal characters";
const BAD_BLOCK: &[u8] = b"ERR a command of this block would break the order of replies";

impl Conversation {
    /// Takes in what the server has said, and goes on with the units that waited for it.
    pub(super) fn advance(&mut self, now: Instant) {
        self.session.take_share_back(false, &mut |recipient, _, outcome| {
            self.outbox.add(recipient, outcome)
        });
        for command in std::mem::take(&mut self.outbox.changes) {
            self.change(command);
        }
        self.advance_pop(now);
        self.end_outdated_put_back(now);
        if std::mem::take(&mut self.session.setbacks.is_wiped) {
            self.outbox.pipeline.wipe();
            if let Some(failure) = &mut self.outbox.failure {
                failure.is_wiped = true;
                failure.is_watch_lost |= self.session.setbacks.is_commit_wiped;
                self.outbox.stop = Some(failure.error.clone());
            }
        }
        let has_given_up = std::mem::take(&mut self.session.setbacks.has_given_up);
        match self.outbox.stop.take() {
            Some(error) if has_given_up => self.end_unread(&error, now),
            Some(error) => self.withdraw_unread(&error, now),
            None => {}
        }
        if self.session.is_idle() {
            self.awaits_change = false;
            // A client that is told of a refused WATCH before its MULTI does not count on that WATCH.
            if std::mem::take(&mut self.outbox.has_refused_watch) && self.block.is_none() {
                self.is_watching &= self.session.watch != WatchState::None;
                self.watched_keys.retain(|_| self.session.watch != WatchState::None);
            }
        }
        self.take_table();
        while self.may_read_next(now)
            && let Some(unit) = self.next_unit()
        {
            self.read_unit(unit, None, now);
        }
        self.show_lost_watch(now);
    }

    fn may_read_next(&mut self, now: Instant) -> bool {
        let is_held_up = self.awaits_change || self.is_popping();
        let Some(unit) = self.unread.front().filter(|_| !is_held_up) else { return false };
        if !unit.is_work() {
            return true;
        }
        if self.session.rules.table().is_none() && !self.is_table_denied {
            if !std::mem::replace(&mut self.is_table_asked_for, true) {
                let ask = Bytes::from_static(b"*1\r\n$7\r\nCOMMAND\r\n");
                self.session.push(Item::with_way(Recipient::Table, 0, ask, SendMode::State));
            }
            return false;
        }
        self.look_for_retry(now)
    }

    fn take_table(&mut self) {
        let Some(table) = self.outbox.table.take() else { return };
        self.is_table_asked_for = false;
        match table {
            Ok(Some(table)) => _ = self.session.rules.table.set(table),
            // Another login may be allowed to ask, so this is not shared.
            Ok(None) => self.is_table_denied = true,
            // The client has not logged in, or the server is busy. Its commands would hear the same.
            Err(line) => {
                while self.unread.front().is_some_and(Unit::is_work)
                    && let Some(unit) = self.next_unit()
                {
                    let mut item = self.item_of(unit);
                    item.answer_with(shape::refused(item.block, &line).into());
                    self.session.push(item);
                }
            }
        }
    }

    /// A write was cut outside a call, and the commands behind it could run before it. Those that set up
    /// the connection still run, since they must hold for what the client sends next.
    fn withdraw_unread(&mut self, error: &Error, now: Instant) {
        // A pop has a step in the session, whose reply must come first.
        if self.is_popping() {
            return self.outbox.stop = Some(error.clone());
        }
        self.break_off_retry(error, now);
        while let Some(unit) = self.next_unit() {
            let withdrawn_for = Some(error).filter(|_| unit.is_work());
            self.read_unit(unit, withdrawn_for, now);
        }
    }

    /// A command has failed for lack of a server, so those that wait behind it must not run either.
    pub(super) fn end_unread(&mut self, error: &Error, now: Instant) {
        let was_idle = self.session.is_idle();
        self.break_off_retry(error, now);
        while let Some(unit) = self.next_unit() {
            self.read_unit(unit, Some(error), now);
        }
        if was_idle {
            self.end_session_items(error, now);
        }
    }

    fn read_unit(&mut self, unit: Unit, withdrawn_for: Option<&Error>, now: Instant) {
        let (digest, replay) = match unit.is_work() {
            true => self.next_of_pipeline(&unit),
            false => (None, Replay::Run),
        };
        let mut item = self.item_of(unit);
        if self.session.rules.hides_cluster {
            self.fit_to_cluster(&mut item);
        }
        item.is_lone = item.block.is_none()
            && self.is_idle()
            && !self.is_in_transaction()
            && !self.checks_for_scripts;
        self.log(&mut item, digest, &replay);
        match (replay, withdrawn_for) {
            (Replay::Unknown(error) | Replay::Unsettled(error), _) => {
                item.end_with(SendMode::Lost(ComparableError(error)));
            }
            _ if matches!(item.way, SendMode::Answered(_)) => {}
            (Replay::Reply(replies), _) => item.answer_with(replies),
            (_, Some(error)) => item.end_with(SendMode::Withdrawn(ComparableError(error.clone()))),
            (Replay::Conflict, None) => {
                item.answer_with(shape::conflict(item.block.unwrap_or(0), self.is_resp3()).into());
            }
            (Replay::CheckLock(command), None) => {
                let check = Item::new((), 0, command, None, &self.session.rules);
                item.wire = check.wire;
                item.with_sources = check.with_sources;
                item.is_simple = false;
            }
            (Replay::Run | Replay::NotLogged, None) => {
                self.note_write(&item, now);
                self.prepare_watch(&item);
            }
        }
        if let Some(item) = self.begin_pop(item, now) {
            self.session.push(item);
        }
    }

    fn item_of(&mut self, unit: Unit) -> Item<Recipient> {
        match unit {
            Unit::Command(command) => self.item_of_command(command),
            Unit::Part(command, part) => {
                let mut item = self.item_of_command(command);
                self.caching = item.caching.filter(|_| matches!(part, Part::Earlier));
                if let Recipient::Client(own) = &mut item.tag {
                    own.part = Some(part);
                }
                item
            }
            Unit::Block(block) => self.item_of_block(block),
            Unit::Queued(replies) => answered(replies),
            Unit::Discard { unwatches } => Item { unwatches, ..answered(b"+OK\r\n".to_vec()) },
        }
    }

    fn item_of_command(&mut self, command: Bytes) -> Item<Recipient> {
        let arguments = Arguments::new(&command);
        if is_asking(&arguments) && self.session.rules.is_cluster {
            self.is_asking = !self.session.rules.hides_cluster;
            return answered(b"+OK\r\n".to_vec());
        }
        if has_two_replies(&arguments) {
            return answered(shape::refused(None, BAD_DIGEST));
        }
        self.checks_for_scripts |= is_subcommand(&arguments, b"SCRIPT", b"EXISTS");
        let way = match change_kind(&arguments) {
            Some(_) => SendMode::State,
            // The sources are shared with other logins, so only a flush that succeeds may drop them.
            None if is_script_flush(&arguments) => SendMode::Unguarded,
            None => return self.item(command, None, 0, None),
        };
        self.awaits_change |= holds_up_later_commands(&arguments);
        self.caching = None;
        let recipient = Recipient::client(0, None, Effect::None, Some(command.clone()));
        let is_asking = std::mem::take(&mut self.is_asking);
        Item { is_asking, ..Item::with_way(recipient, 0, command, way) }
    }

    fn item_of_block(
        &mut self,
        Block { commands, answered, is_watched }: Block,
    ) -> Item<Recipient> {
        let arguments = || commands.iter().map(|command| Arguments::new(command));
        let select = arguments()
            .rposition(|command| change_kind(&command).is_some_and(|kind| kind == b"SELECT"));
        self.awaits_change |= select.is_some();
        if arguments().any(|command| change_kind(&command).is_some()) {
            self.session.sharing.end();
        }
        let change = select.map(|place| commands[place].clone());
        let mut item = self.item(commands.concat().into(), Some(commands.len()), answered, change);
        item.is_watched = is_watched;
        let breaks_order = |(place, command): (usize, Arguments<'_>)| {
            let is_last = place + 1 == commands.len();
            has_two_replies(&command)
                || (is_foreign(&command) && !fits_in_block(&command, self.is_resp3(), is_last))
        };
        if arguments().enumerate().any(breaks_order) {
            item.answer_with(shape::refused(item.block, BAD_BLOCK).into());
        }
        item
    }

    fn item(
        &mut self,
        wire: Bytes,
        block: Option<usize>,
        skip: usize,
        change: Option<Bytes>,
    ) -> Item<Recipient> {
        let mut item = Item::new(Recipient::Nobody, 0, wire, block, &self.session.rules);
        // On a Cluster, a write without keys must use a session key that this node has.
        let is_on_one_node = self.session.rules.is_cluster && !self.session.rules.hides_cluster;
        if is_on_one_node && !item.has_slot && item.way == SendMode::Guarded {
            match self.session.keys.keys().next() {
                Some(&(_, slot)) => item.slot = slot,
                None => item.send_unguarded(),
            }
        }
        let effect = match (item.may_write(), item.block_time.is_zero()) {
            (false, _) => Effect::None,
            (true, true) => Effect::Write,
            (true, false) => Effect::Pop,
        };
        item.tag = Recipient::client(skip, block, effect, change);
        item.is_asking = std::mem::take(&mut self.is_asking);
        item.caching = self.caching.take();
        item
    }

    /// A commit gets one try, since it spends its WATCH. So an empty call goes first, and mends what
    /// would stop the commit: a missing key, a server that has gone back, or a demoted master.
    fn prepare_watch(&mut self, item: &Item<Recipient>) {
        let session = &self.session;
        let uses_calls = session.rules.guards_writes && !session.is_unguarded;
        let is_first = item.way == SendMode::State && session.watch == WatchState::None;
        if !session.shows_lost_watch || !uses_calls || !is_first || item.is_asking {
            return;
        }
        let mut arguments = Arguments::new(&item.wire);
        let is_watch = arguments.next().is_some_and(|name| name.eq_ignore_ascii_case(b"WATCH"));
        let Some(key) = arguments.next().filter(|_| is_watch) else { return };
        let slot = if self.session.rules.is_cluster { slot_of(key) } else { 0 };
        let ping = Bytes::from_static(b"*1\r\n$4\r\nPING\r\n");
        let ping = Item::with_way(Recipient::Nobody, 0, ping, SendMode::Guarded);
        self.session.push(Item { slot, is_read_in_call: true, prepares_watch: true, ..ping });
    }

    /// Some callers take a conflict to mean that another has done their work. So a client that reports
    /// a cut under a WATCH gets that cut at its next read, and not a conflict at its commit.
    fn show_lost_watch(&mut self, now: Instant) {
        let session = &self.session;
        if !session.shows_lost_watch || !self.is_watching || session.watch != WatchState::Lost {
            return;
        }
        let is_read = |item: &Item<Recipient>| !item.may_write() && !item.is_watched;
        let only_reads = !session.items.is_empty() && session.items.iter().all(is_read);
        if only_reads && self.block.is_none() && !session.is_waiting() {
            let error = Error::new(Cause::Closed, "the connection was lost, and its WATCH with it");
            self.end_session_items(&error, now);
            self.end_unread(&error, now);
            if let Some(failure) = &mut self.outbox.failure {
                failure.is_watch_lost = true;
            }
        }
    }
}

impl Item<Recipient> {
    pub(super) fn answer_with(&mut self, replies: Bytes) {
        self.end_with(SendMode::Answered(replies));
    }

    /// It is not sent. If it is a commit, the connection's WATCH must end all the same.
    fn end_with(&mut self, way: SendMode) {
        self.way = way;
        self.unwatches |= std::mem::take(&mut self.is_watched);
    }
}

impl Unit {
    /// Whether it is a command or block for the server's data, and not a step that sets up the connection.
    pub(super) fn is_work(&self) -> bool {
        match self {
            Self::Command(command) => {
                let arguments = Arguments::new(command);
                change_kind(&arguments).is_none() && !is_asking(&arguments)
            }
            Self::Part(..) | Self::Block(_) => true,
            Self::Queued(_) | Self::Discard { .. } => false,
        }
    }
}

/// Whether it is an UNSUBSCRIBE that leaves the rest of EXEC's reply in place. It gets a frame per channel.
/// In RESP2 a connection that sends MULTI has no subscriptions, and in RESP3 further frames are pushes.
fn fits_in_block(command: &Arguments<'_>, is_resp3: bool, is_last: bool) -> bool {
    let has_one_frame = command.len() == 2 || (command.len() == 1 && !is_resp3);
    command.get(0).is_some_and(|name| name.to_ascii_uppercase().ends_with(b"UNSUBSCRIBE"))
        && (has_one_frame || (is_resp3 && is_last))
}

fn is_asking(arguments: &Arguments<'_>) -> bool {
    arguments.len() == 1
        && arguments.get(0).is_some_and(|name| name.eq_ignore_ascii_case(b"ASKING"))
}

fn answered(replies: Vec<u8>) -> Item<Recipient> {
    let recipient = Recipient::client(0, None, Effect::None, None);
    Item::with_way(recipient, 0, Bytes::new(), SendMode::Answered(replies.into()))
}
