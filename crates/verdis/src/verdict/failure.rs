//! A server's error: who wrote it, and how much of it may be shown.

use std::borrow::Cow;
use std::fmt;

use super::error_codes::known;
use super::{Class, ErrorClass, Nature, State};
use crate::resp::Arguments;

/// An error that the server gave for one operation.
///
/// `Display` and `Debug` show the code and as much of the text as cannot echo an argument.
#[derive(Clone, Copy)]
pub struct Failure<'a> {
    line: &'a [u8],
    command: &'a [u8],
    effects_possible: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Author {
    Server,
    /// It has a code, but none that the server is known to use.
    Unclear,
    Proxy,
}

/// A refusal that came before the command ran and that may pass.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Refusal {
    Moved(String),
    Ask(String),
    /// The slot is between nodes, or the cluster is between masters.
    Unsettled,
    /// The node is a replica now.
    NotMaster,
    NoScript,
    /// Busy, loading, out of memory or short of replicas.
    NotReady,
}

impl<'a> Failure<'a> {
    pub(crate) fn new(line: &'a [u8], command: &'a [u8], effects_possible: bool) -> Self {
        Self { line, command, effects_possible }
    }

    pub(crate) fn of_own_step(line: &'a [u8]) -> Self {
        Self::new(line, b"*0\r\n", false)
    }

    /// The code of an error whose command is not at hand.
    pub(crate) fn known_code(line: &[u8]) -> &'static str {
        known(line).map_or("ERR", |(code, _)| code)
    }

    /// The error's first word, such as `WRONGTYPE`. A word that could be one of the command's
    /// arguments, or anything that a script made up, is given as `ERR`.
    #[must_use]
    pub fn code(&self) -> &'a str {
        let word = self.line.split(|&byte| byte == b' ').next().unwrap_or_default();
        let word = str::from_utf8(word).unwrap_or_default();
        let is_code = known(self.line).is_some()
            || (!self.is_from_script()
                && (2..=32).contains(&word.len())
                && word.bytes().all(|byte| byte.is_ascii_uppercase())
                && !self.echoes(word));
        if is_code { word } else { "ERR" }
    }

    /// The server's whole text. It can hold keys and values, so keep it out of logs.
    #[must_use]
    pub fn message(&self) -> Cow<'a, str> {
        String::from_utf8_lossy(self.line)
    }

    /// Whether data can have changed despite the error: a script can write and then fail.
    #[must_use]
    pub fn effects_possible(&self) -> bool {
        self.effects_possible
    }

    /// Whether the server raises this error only before it runs a command. A script can fake it.
    pub(crate) fn precedes_execution(&self) -> bool {
        let texts: [&[u8]; 4] = [
            b"ERR unknown command",
            b"ERR unknown subcommand",
            b"ERR wrong number of arguments",
            b"ERR Protocol error",
        ];
        ErrorClass::of(self.line) != ErrorClass::Command
            || texts.iter().any(|text| self.line.starts_with(text))
    }

    /// Who wrote an error. A proxy can give up on a command that the server goes on to run.
    pub(crate) fn author(line: &[u8]) -> Author {
        /// What twemproxy, Codis, Predixy and others put after `ERR` when they lose their server.
        const OF_PROXIES: &[&str] = &[
            "connection",
            "broken pipe",
            "timed out",
            "timeout",
            "upstream",
            "backend",
            "server closed",
            "no route",
            "network is",
            "resource temporarily",
            "transport endpoint",
            "handle re",
            "server connection",
            "proxy",
            "operation timed out",
        ];
        let text = String::from_utf8_lossy(&line[..line.len().min(64)]);
        let (code, rest) = text.split_once(' ').unwrap_or((&text, ""));
        let rest = rest.to_ascii_lowercase();
        let is_code = code.len() > 1 && code.bytes().all(|byte| byte.is_ascii_uppercase());
        match code {
            "ERR" if rest.starts_with("timeout is") => Author::Server,
            "ERR" if OF_PROXIES.iter().any(|words| rest.starts_with(words)) => Author::Proxy,
            _ if known(line).is_some() => Author::Server,
            _ if is_code && code != "UNKNOWN" => Author::Unclear,
            _ => Author::Proxy,
        }
    }

    pub(crate) fn refusal(&self) -> Option<Refusal> {
        let address = || Some(str::from_utf8(self.line).ok()?.split(' ').nth(2)?.to_owned());
        if ErrorClass::of(self.line) == ErrorClass::NoScript {
            return Some(Refusal::NoScript);
        }
        match State::of(self.line)? {
            State::Moved => address().map(Refusal::Moved),
            State::Ask => address().map(Refusal::Ask),
            State::Unsettled => Some(Refusal::Unsettled),
            State::NotMaster => Some(Refusal::NotMaster),
            State::Loading | State::Busy | State::OutOfMemory | State::NoReplicas => {
                Some(Refusal::NotReady)
            }
            State::DiskFailed => None,
        }
    }

    fn is_from_script(&self) -> bool {
        Class::of(Arguments::new(self.command)).nature == Nature::Script
    }

    fn echoes(&self, text: &str) -> bool {
        let words = || text.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty());
        Arguments::new(self.command).skip(1).any(|argument| match argument.len() {
            0 => false,
            1..4 => words().any(|word| word.as_bytes() == argument),
            len => memchr::memmem::find(text.as_bytes(), &argument[..len.min(16)]).is_some(),
        })
    }
}

impl fmt::Display for Failure<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let code = self.code();
        f.write_str(code)?;
        let message = self.message();
        let Some(text) = message.strip_prefix(code).filter(|_| !self.is_from_script()) else {
            return Ok(());
        };
        // Servers quote what they echo; an apostrophe inside a word opens no quote.
        let quote = [" '", " `", " \"", ":'", "='"].iter().filter_map(|mark| text.find(mark)).min();
        // These two quote only the server's own words.
        let quote = quote.filter(|_| code != "OOM" && !text.starts_with(" wrong number of argu"));
        let text = text[..quote.unwrap_or(text.len())].trim_end_matches([' ', ',', ':']);
        let is_fixed_text = matches!(code, "WRONGTYPE" | "READONLY" | "OOM" | "IDCONFLICT");
        if text.len() > 200
            || text.contains(char::is_control)
            || (!is_fixed_text && self.echoes(text))
        {
            return Ok(());
        }
        f.write_str(text)
    }
}

impl fmt::Debug for Failure<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Failure")
            .field("error", &self.to_string())
            .field("effects_possible", &self.effects_possible)
            .finish()
    }
}

/// A command's name as logs show it. Anything that does not look like a name may be stray data.
pub(crate) fn command_name(name: &[u8]) -> String {
    let is_name = (1..=48).contains(&name.len())
        && name.iter().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(byte))
        // Only a module's commands have digits, and tokens mostly do.
        && (name.contains(&b'.') || !name.iter().any(u8::is_ascii_digit));
    if is_name { String::from_utf8_lossy(name).to_ascii_uppercase() } else { "?".to_owned() }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shown(line: &str, command: &[&str]) -> String {
        let mut wire = Vec::new();
        crate::resp::encode(&mut wire, command);
        Failure::new(line.as_bytes(), &wire, false).to_string()
    }

    #[test]
    fn echoed_arguments_are_not_shown() {
        let unknown = "ERR unknown command 'SETT', with args beginning with: 'k' 'secret'";
        assert_eq!(shown(unknown, &["SETT", "k", "secret"]), "ERR unknown command");
        assert_eq!(shown("ERR Unsupported option secret", &["EXPIRE", "k", "1", "secret"]), "ERR");
        assert_eq!(shown("SECRET", &["EVAL", "return redis.error_reply(x)", "0"]), "ERR");
        assert_eq!(shown("ERR stored secret", &["EVAL", "error(x)", "0"]), "ERR");
        assert_eq!([b"sk_live_12".as_slice(), b"r64.add"].map(command_name), ["?", "R64.ADD"]);
        for (whole, command) in [
            ("ERR wrong number of arguments for 'get' command", "GET"),
            ("OOM command not allowed when used memory > 'maxmemory'.", "SET"),
        ] {
            assert_eq!(shown(whole, &[command]), whole);
        }
        let plain = "ERR value is not an integer or out of range";
        assert_eq!(shown(plain, &["INCR", "k"]), plain);
    }
}
