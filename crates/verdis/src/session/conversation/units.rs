//! Groups a client's commands into units: lone commands and MULTI blocks.

use bytes::Bytes;

use super::Conversation;
use super::parts::Part;
use crate::resp::{Arguments, uppercase};
use crate::session::shape;

#[derive(Debug)]
pub(super) enum Unit {
    Command(Bytes),
    /// A command for some of the keys of the client's command.
    Part(Bytes, Part),
    Block(Block),
    /// The replies to the commands of a block so far, for a client that waits for them.
    Queued(Vec<u8>),
    Discard {
        unwatches: bool,
    },
}

#[derive(Debug, Default)]
pub(super) struct Block {
    pub(super) commands: Vec<Bytes>,
    /// How many replies the client has had for it.
    pub(super) answered: usize,
    pub(super) is_watched: bool,
}

impl Unit {
    pub(super) fn commands(&self) -> &[Bytes] {
        match self {
            Self::Command(command) | Self::Part(command, _) => std::slice::from_ref(command),
            Self::Block(block) => &block.commands,
            Self::Queued(_) | Self::Discard { .. } => &[],
        }
    }

    pub(super) fn bytes(&self) -> usize {
        self.commands().iter().map(Bytes::len).sum()
    }
}

impl Conversation {
    pub(super) fn add_command(&mut self, command: Bytes) {
        let mut buffer = [0; 48];
        let arguments = Arguments::new(&command);
        let name = uppercase(arguments.get(0).unwrap_or_default(), &mut buffer);
        let is_alone = arguments.len() == 1;
        match (name, &mut self.block) {
            (b"MULTI", None) if is_alone => self.block = Some(Block::default()),
            (b"EXEC", Some(block)) if is_alone => {
                let is_watched = std::mem::take(&mut self.is_watching);
                let block = Block { is_watched, ..std::mem::take(block) };
                self.block = None;
                self.add_unit(Unit::Block(block));
            }
            (b"DISCARD" | b"RESET", Some(_)) if is_alone => {
                self.answer_open_block();
                self.block = None;
                let unwatches = std::mem::take(&mut self.is_watching);
                let is_reset = name == b"RESET";
                self.add_unit(if is_reset {
                    Unit::Command(command)
                } else {
                    Unit::Discard { unwatches }
                });
            }
            (_, Some(block)) => block.commands.push(command),
            (_, None) => {
                let unwatches = is_alone && matches!(name, b"UNWATCH" | b"RESET");
                self.is_watching = name == b"WATCH" || (self.is_watching && !unwatches);
                self.add_lone_command(command);
            }
        }
    }

    pub(super) fn add_unit(&mut self, unit: Unit) {
        self.unread_bytes += unit.bytes();
        self.unread.push_back(unit);
    }

    pub(super) fn next_unit(&mut self) -> Option<Unit> {
        let unit = self.unread.pop_front()?;
        self.unread_bytes -= unit.bytes();
        Some(unit)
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
            // The server may know a command that its table lacked, so that is left to it.
            let traits = self.session.rules.traits(&arguments);
            match uppercase(arguments.get(0).unwrap_or_default(), &mut [0; 48]) {
                _ if traits.is_some_and(|traits| !traits.has_right_arity) => {
                    shape::error(b"ERR wrong number of arguments", &mut replies);
                }
                b"MULTI" => shape::error(b"ERR MULTI calls can not be nested", &mut replies),
                b"WATCH" => shape::error(b"ERR WATCH inside MULTI is not allowed", &mut replies),
                _ if traits.is_some_and(|traits| !traits.runs_in_blocks) => {
                    shape::error(b"ERR Command not allowed inside a transaction", &mut replies);
                }
                _ => replies.extend_from_slice(b"+QUEUED\r\n"),
            }
        }
        block.answered = block.commands.len() + 1;
        self.add_unit(Unit::Queued(replies));
    }
}

/// Whether replies would no longer pair with commands after it.
pub(super) fn is_foreign(arguments: &Arguments<'_>) -> bool {
    let mut buffer = [0; 48];
    match uppercase(arguments.get(0).unwrap_or_default(), &mut buffer) {
        b"MONITOR" | b"SYNC" | b"PSYNC" | b"REPLCONF" | b"QUIT" => true,
        b"CLIENT" => arguments.get(1).is_some_and(|word| word.eq_ignore_ascii_case(b"REPLY")),
        b"SCRIPT" => arguments.get(1).is_some_and(|word| word.eq_ignore_ascii_case(b"DEBUG")),
        name => name.ends_with(b"SUBSCRIBE"),
    }
}
