//! Follows the commands that change a connection, so that a new one can be made like it.

use bytes::Bytes;

use super::Conversation;
use crate::connection::{ReplicaWait, Request, lock};
use crate::resp::{Arguments, integer, uppercase};

/// Libraries that report a cut under a WATCH to their caller. Others, such as ioredis, connect again and
/// commit without it.
const REPORT_A_LOST_WATCH: [&[u8]; 2] = [b"redis-py", b"valkey-py"];
/// Clients that answer each command by itself, so that its caller may count on an early reply.
const SHARE_A_CONNECTION: [&[u8]; 5] =
    [b"ioredis", b"iovalkey", b"node-redis", b"Lettuce", b"SE.Redis"];

impl Conversation {
    /// Records a command that the server has accepted.
    pub(super) fn change(&mut self, command: Bytes) {
        let arguments = Arguments::new(&command);
        if is_script_flush(&arguments) {
            *lock(&self.session.rules.scripts) = Default::default();
        }
        let Some(kind) = change_kind(&arguments) else { return };
        let word = |index| arguments.get(index).unwrap_or_default();
        match &kind[..] {
            b"WATCH" | b"UNWATCH" => return,
            b"CLIENT CACHING" => return self.caching = Some(word(2).eq_ignore_ascii_case(b"YES")),
            b"RESET" => return self.reset(0, false),
            b"HELLO" => return self.hello(&arguments),
            b"SELECT" => self.session.dialect.database = integer(word(1)).unwrap_or(0),
            b"AUTH" => self.log_in(Some(if arguments.len() > 2 { word(1) } else { b"default" })),
            b"CLIENT TRACKING" => {
                self.session.is_tracking = word(2).eq_ignore_ascii_case(b"ON");
                self.session.hides_own_writes = self.session.is_tracking
                    && arguments.clone().any(|word| word.eq_ignore_ascii_case(b"NOLOOP"));
            }
            b"CLIENT SETINFOLIB-NAME" => {
                let is_among = |names: &[&[u8]]| names.iter().any(|name| word(3).starts_with(name));
                self.session.shows_lost_watch |= is_among(&REPORT_A_LOST_WATCH);
                self.resends_only_unanswered |= is_among(&SHARE_A_CONNECTION);
            }
            _ => {}
        }
        self.keep(kind, command);
    }

    /// HELLO can also log in and name the connection. Each part is kept by itself, so that a later AUTH
    /// replaces a login that may have expired by the next reconnect.
    fn hello(&mut self, arguments: &Arguments<'_>) {
        let mut words = arguments.clone().skip(1);
        let Some(version) = words.next() else { return };
        self.set_protocol(version == b"3");
        self.keep(b"HELLO".to_vec(), Request::of([b"HELLO", version]).wire.into());
        while let (Some(option), Some(value)) = (words.next(), words.next()) {
            let part = match option.eq_ignore_ascii_case(b"AUTH") {
                true => Request::of([b"AUTH", value, words.next().unwrap_or_default()]),
                false => Request::of([b"CLIENT", option, value]),
            };
            self.change(part.wire.into());
        }
    }

    fn keep(&mut self, kind: Vec<u8>, command: Bytes) {
        self.session.sharing.reset();
        self.forget_watcher();
        self.setup.retain(|(old, _)| *old != kind);
        // The login comes first, since other commands need it.
        let place = if kind == b"AUTH" { 0 } else { self.setup.len() };
        self.setup.insert(place, (kind, command));
    }

    fn log_in(&mut self, user: Option<&[u8]>) {
        if self.session.user.as_deref() != user {
            self.session.release_keys();
            self.session.user = user.map(Into::into);
            self.caller_changed();
        }
        // Another user has other rights, and perhaps none to the old keys.
        self.session.dialect.declares_keys = true;
        self.session.is_unguarded = false;
        self.is_table_denied = false;
        self.forget_pop_rights();
        self.held.wait.iter_mut().for_each(ReplicaWait::login_changed);
    }

    fn set_protocol(&mut self, is_resp3: bool) {
        if std::mem::replace(&mut self.session.dialect.is_resp3, is_resp3) != is_resp3 {
            self.caller_changed();
        }
    }

    pub(super) fn reset(&mut self, database: i64, is_resp3: bool) {
        self.session.dialect.database = database;
        self.watched_keys.clear();
        self.session.is_tracking = false;
        self.session.hides_own_writes = false;
        // RESET also ends a login that the driver had given it.
        self.session.sharing.end();
        self.set_protocol(is_resp3);
        self.log_in(None);
        self.setup.clear();
        self.forget_watcher();
    }
}

pub(super) fn is_script_flush(arguments: &Arguments<'_>) -> bool {
    is_subcommand(arguments, b"SCRIPT", b"FLUSH")
}

pub(super) fn is_subcommand(arguments: &Arguments<'_>, name: &[u8], subcommand: &[u8]) -> bool {
    let is =
        |index, word: &[u8]| arguments.get(index).is_some_and(|own| own.eq_ignore_ascii_case(word));
    is(0, name) && is(1, subcommand)
}

/// Whether its reply decides how later commands must be read.
pub(super) fn holds_up_later_commands(arguments: &Arguments<'_>) -> bool {
    change_kind(arguments).is_none_or(|kind| !matches!(&kind[..], b"WATCH" | b"UNWATCH"))
}

/// Which part of the connection's state the command sets, if any. A later one of its kind replaces it.
pub(super) fn change_kind(arguments: &Arguments<'_>) -> Option<Vec<u8>> {
    let word = |index| arguments.get(index).unwrap_or_default().to_ascii_uppercase();
    Some(match uppercase(arguments.get(0)?, &mut [0; 48]) {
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
