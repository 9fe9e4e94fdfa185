//! Follows the commands that change a connection, so that a new one can be made like it.

use bytes::Bytes;

use super::Conversation;
use crate::resp::{Arguments, integer, uppercase};

impl Conversation {
    pub(super) fn change(&mut self, command: Bytes) {
        let arguments = Arguments::new(&command);
        let (Some(kind), dialect) = (change_kind(&arguments), &mut self.session.dialect) else {
            return;
        };
        let number = arguments.get(1).and_then(integer);
        match &kind[..] {
            b"WATCH" | b"UNWATCH" | b"CLIENT CACHING" => return,
            b"RESET" => {
                (dialect.database, dialect.is_resp3) = (0, false);
                return self.setup.clear();
            }
            b"SELECT" => dialect.database = number.unwrap_or(0),
            b"HELLO" | b"HELLO AUTH" if number.is_none() => return,
            b"HELLO" | b"HELLO AUTH" => dialect.is_resp3 = number == Some(3),
            _ => {}
        }
        // Another user has other rights, and perhaps none to the old keys.
        if kind.ends_with(b"AUTH") {
            (dialect.declares_keys, self.session.is_unguarded) = (true, false);
        }
        self.setup.retain(|(old, _)| *old != kind);
        // Logins are replayed first, since other commands need them. A new login goes after the older
        // ones, so that its user is the one in force.
        let logins = self.setup.iter().take_while(|(old, _)| old.ends_with(b"AUTH")).count();
        if kind == b"HELLO AUTH" {
            self.setup.retain(|(old, _)| old != b"HELLO");
        }
        self.setup.insert(
            if kind.ends_with(b"AUTH") { logins } else { self.setup.len() },
            (kind, command),
        );
    }
}

/// Which part of the connection's state the command sets, if any. A later one of its kind replaces it.
pub(super) fn change_kind(arguments: &Arguments<'_>) -> Option<Vec<u8>> {
    let word = |index| arguments.get(index).unwrap_or_default().to_ascii_uppercase();
    Some(match uppercase(arguments.get(0)?, &mut [0; 48]) {
        b"HELLO" if word(2) == b"AUTH" || word(4) == b"AUTH" => b"HELLO AUTH".to_vec(),
        name @ (b"AUTH" | b"HELLO" | b"SELECT" | b"RESET" | b"WATCH" | b"UNWATCH") => name.to_vec(),
        b"READONLY" | b"READWRITE" => b"READONLY".to_vec(),
        b"CLIENT" => match &word(1)[..] {
            b"SETINFO" | b"CAPA" => [b"CLIENT ".to_vec(), word(1), word(2)].concat(),
            b"SETNAME"
            | b"TRACKING"
            | b"CACHING"
            | b"NO-EVICT"
            | b"NO-TOUCH"
            | b"IMPORT-SOURCE"
            | b"MAINT_NOTIFICATIONS" => [b"CLIENT ".to_vec(), word(1)].concat(),
            _ => return None,
        },
        _ => return None,
    })
}
