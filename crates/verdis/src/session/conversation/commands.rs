//! Turns the client's commands into a session's items.

use bytes::Bytes;

use super::Conversation;
use super::outbox::{Effect, Recipient};
use super::setup::change_kind;
use crate::resp::{Arguments, uppercase};
use crate::session::item::{Item, SendMode};
use crate::session::parcel::WatchState;
use crate::session::shape;
use crate::verdict::{Class, Rule, has_two_replies};

/// A MULTI block that has no EXEC yet.
#[derive(Debug, Default)]
pub(super) struct Block {
    commands: Vec<Bytes>,
    /// How many replies the client has had for it.
    answered: usize,
}

impl Conversation {
    pub(super) fn read_commands(&mut self) {
        while let Some(command) = self.unread.front() {
            let is_known = self.session.rules.table.get().is_some();
            if !is_known && change_kind(&Arguments::new(command)).is_none() {
                if !std::mem::replace(&mut self.is_table_asked_for, true) {
                    let ask = Bytes::from_static(b"*1\r\n$7\r\nCOMMAND\r\n");
                    self.session.push(Item::with_way(Recipient::Table, 0, ask, SendMode::State));
                }
                return;
            }
            if let Some(command) = self.unread.pop_front() {
                self.read_command(command);
            }
        }
    }

    fn read_command(&mut self, command: Bytes) {
        let mut buffer = [0; 48];
        let arguments = Arguments::new(&command);
        let name = uppercase(arguments.get(0).unwrap_or_default(), &mut buffer);
        let is_alone = arguments.len() == 1;
        match (name, &mut self.block) {
            (b"MULTI", None) if is_alone => self.block = Some(Block::default()),
            (b"EXEC", Some(_)) if is_alone => self.commit(),
            (b"DISCARD" | b"RESET", Some(_)) if is_alone => {
                self.answer_open_block();
                self.block = None;
                if name == b"RESET" {
                    return self.read_command(command);
                }
                let unwatches = std::mem::take(&mut self.is_watching);
                self.session.push(Item { unwatches, ..answered(b"+OK\r\n".to_vec()) });
            }
            (_, Some(block)) => block.commands.push(command),
            (b"ASKING", None) if is_alone && self.session.rules.is_cluster => {
                self.is_asking = true;
                self.session.push(answered(b"+OK\r\n".to_vec()));
            }
            _ if has_two_replies(&arguments) => {
                self.session.push(answered(shape::refused(None, BAD_DIGEST)))
            }
            _ if change_kind(&arguments).is_some() => {
                self.is_watching = name == b"WATCH"
                    || (self.is_watching && !matches!(name, b"UNWATCH" | b"RESET"));
                let recipient = Recipient::Client {
                    skip: 0,
                    block: None,
                    effect: Effect::None,
                    change: Some(command.clone()),
                };
                let is_asking = std::mem::take(&mut self.is_asking);
                self.session.push(Item {
                    is_asking,
                    ..Item::with_way(recipient, 0, command, SendMode::State)
                });
            }
            _ => {
                // After a reconnect, WAIT covers earlier writes by way of the session's key. A PING in a
                // script call makes sure that there is one.
                if self.session.counts.cuts > 0
                    && Class::of(arguments).rule == Rule::Acknowledged
                    && self.session.rules.guards_writes
                {
                    let ping = Bytes::from_static(b"*1\r\n$4\r\nPING\r\n");
                    let mut touch = Item::with_way(Recipient::Nobody, 0, ping, SendMode::Guarded);
                    self.place(&mut touch);
                    self.session.push(touch);
                }
                let item = self.item(command, None, 0, None);
                self.session.push(item);
            }
        }
    }

    fn item(
        &mut self,
        wire: Bytes,
        block: Option<usize>,
        skip: usize,
        change: Option<Bytes>,
    ) -> Item<Recipient> {
        let mut item = Item::new(Recipient::Nobody, 0, wire, block, &self.session.rules);
        self.place(&mut item);
        let effect = match () {
            () if !item.patience.is_zero() => Effect::Pop,
            () if item.may_write() => Effect::Write,
            () => Effect::None,
        };
        (item.tag, item.is_asking) = (
            Recipient::Client { skip, block, effect, change },
            std::mem::take(&mut self.is_asking),
        );
        item
    }

    /// On a Cluster, a write without keys must use a session key that this node has.
    fn place(&self, item: &mut Item<Recipient>) {
        if self.session.rules.is_cluster && !item.has_slot && item.way == SendMode::Guarded {
            match self.session.keys.keys().next() {
                Some(&(_, slot)) => item.slot = slot,
                None => item.way = SendMode::Unguarded,
            }
        }
    }

    fn commit(&mut self) {
        let Block { commands, answered: skip } = self.block.take().unwrap_or_default();
        let is_watched = std::mem::take(&mut self.is_watching);
        let arguments = || commands.iter().map(|command| Arguments::new(command));
        let select = arguments()
            .rposition(|command| change_kind(&command).is_some_and(|kind| kind == b"SELECT"));
        let mut item = self.item(
            commands.concat().into(),
            Some(commands.len()),
            skip,
            select.map(|place| commands[place].clone()),
        );
        item.is_watched = is_watched;
        if arguments().any(|command| has_two_replies(&command) || is_foreign(&command)) {
            let replies = shape::refused(
                Some(commands.len()),
                b"ERR a command of this block would break the order of replies",
            );
            (item.way, item.is_watched, item.unwatches) =
                (SendMode::Answered(replies.into()), false, is_watched);
        }
        self.session.push(item);
    }

    /// A client that has stopped inside a block waits for these replies before it goes on. The server
    /// sees the block only at its EXEC, so an error that only the server can find comes then.
    pub(super) fn answer_open_block(&mut self) {
        let Some(block) =
            self.block.as_mut().filter(|block| block.answered <= block.commands.len())
        else {
            return;
        };
        let mut replies = Vec::new();
        if block.answered == 0 {
            shape::queued(0, &mut replies);
        }
        for command in &block.commands[block.answered.max(1) - 1..] {
            let arguments = Arguments::new(command);
            let table_error =
                self.session.rules.table().and_then(|table| table.queue_error(&arguments));
            match uppercase(arguments.get(0).unwrap_or_default(), &mut [0; 48]) {
                _ if let Some(line) = table_error => shape::error(line.as_bytes(), &mut replies),
                b"MULTI" => shape::error(b"ERR MULTI calls can not be nested", &mut replies),
                b"WATCH" => shape::error(b"ERR WATCH inside MULTI is not allowed", &mut replies),
                _ => replies.extend_from_slice(b"+QUEUED\r\n"),
            }
        }
        block.answered = block.commands.len() + 1;
        self.session.push(answered(replies));
    }

    /// Records the settings that the server has accepted, such as SELECT, and its answer to COMMAND.
    /// Then goes on with the commands that waited for that answer.
    pub(super) fn take_in(&mut self) {
        for command in std::mem::take(&mut self.outbox.changes) {
            self.change(command);
        }
        // A client that is told of a refused WATCH before its MULTI does not count on that WATCH.
        if self.session.is_idle()
            && std::mem::take(&mut self.outbox.has_refused_watch)
            && self.block.is_none()
        {
            self.is_watching &= self.session.watch != WatchState::None;
        }
        let Some(table) = self.outbox.table.take() else { return };
        self.is_table_asked_for = false;
        match table {
            Ok(table) => _ = self.session.rules.table.set(table),
            // The client has not logged in, or the server is busy or away. Its commands would hear the same.
            Err(line) => {
                while self
                    .unread
                    .pop_front_if(|command| change_kind(&Arguments::new(command)).is_none())
                    .is_some()
                {
                    self.session.push(answered(shape::refused(None, &line)));
                }
            }
        }
        self.read_commands();
    }
}

const BAD_DIGEST: &[u8] = b"ERR must be exactly 16 hexadecimal characters";

fn answered(replies: Vec<u8>) -> Item<Recipient> {
    let recipient = Recipient::Client { skip: 0, block: None, effect: Effect::None, change: None };
    Item::with_way(recipient, 0, Bytes::new(), SendMode::Answered(replies.into()))
}

pub(super) fn is_foreign(arguments: &Arguments<'_>) -> bool {
    let mut buffer = [0; 48];
    match uppercase(arguments.get(0).unwrap_or_default(), &mut buffer) {
        b"MONITOR" | b"SYNC" | b"PSYNC" | b"REPLCONF" | b"QUIT" => true,
        b"CLIENT" => arguments.get(1).is_some_and(|word| word.eq_ignore_ascii_case(b"REPLY")),
        b"SCRIPT" => arguments.get(1).is_some_and(|word| word.eq_ignore_ascii_case(b"DEBUG")),
        name => name.ends_with(b"SUBSCRIBE"),
    }
}
