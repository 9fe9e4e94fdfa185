//! What a server has said about itself. No I/O.

use crate::verdict::State;
use std::collections::HashMap;

use crate::connection::{Greeting, info_field};

/// A command, and the kind of Verdis's key that it is tried on, such as `session`.
pub(super) type Probe = (&'static str, &'static str);

/// What a server answered to a command that it was asked to queue.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Answer {
    Accepted,
    /// The ACL allows it, but the server's state does not. This has the error's code.
    Refused(String),
    /// The ACL allows it, and another node serves the key.
    Redirected,
    CommandDenied,
    KeyDenied,
    /// The server does not have the command, or has it under another name.
    Missing,
    Untold,
}

impl Answer {
    /// A server checks that a command exists, then the ACL, and then its own state.
    pub(super) fn of_error(line: &[u8]) -> Self {
        let line = String::from_utf8_lossy(line);
        let says = |words| line.to_ascii_lowercase().contains(words);
        match line.split(' ').next().unwrap_or_default() {
            "NOPERM" if says("to run the") => Self::CommandDenied,
            "NOPERM" if says("key") => Self::KeyDenied,
            "NOPERM" => Self::CommandDenied,
            "MOVED" | "ASK" | "TRYAGAIN" | "CROSSSLOT" => Self::Redirected,
            code if State::of(code).is_some() => Self::Refused(code.to_owned()),
            "NOSCRIPT" => Self::Accepted,
            // An EXEC that the ACL denies says so inside its EXECABORT.
            "EXECABORT" if says("noperm") => Self::CommandDenied,
            _ if says("number of keys") || says("without multi") => Self::Accepted,
            _ if ["unknown command", "unsupported command", "disabled"].into_iter().any(says) => {
                Self::Missing
            }
            _ => Self::Untold,
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct Facts {
    pub(super) greeting: Greeting,
    /// Empty if INFO is denied.
    pub(super) info: String,
    /// Those settings that CONFIG GET gave.
    pub(super) config: HashMap<&'static str, String>,
    pub(super) answers: HashMap<Probe, Answer>,
}

impl Facts {
    pub(super) fn info(&self, field: &str) -> Option<&str> {
        info_field(&self.info, field)
    }

    pub(super) fn config(&self, name: &str) -> Option<&str> {
        self.config.get(name).map(String::as_str)
    }

    pub(super) fn answer(&self, probe: Probe) -> &Answer {
        self.answers.get(&probe).unwrap_or(&Answer::Untold)
    }

    pub(super) fn has_field_expiry(&self) -> bool {
        *self.answer(("HPEXPIRE", "receipt")) != Answer::Missing
    }
}
