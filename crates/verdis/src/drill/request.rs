//! What the drill needs to know of one request, without its values.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use super::effect::{Effect, words};
use crate::resp::{Arguments, encode, integer};
use crate::session::names_in_short_cut;
use crate::verdict::{Class, CommandTable, Keys, Nature, command_name};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    /// A read, or a write under a receipt.
    Harmless,
    Write,
    /// A script that is not Verdis's, or a command that no table describes.
    MaybeWrite,
    Watch,
    Unwatch,
    Multi,
    Exec,
    Discard,
}

/// What a request does to the pairing of requests and replies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Pairing {
    OneReply,
    /// Answered by pushes in RESP3, and by any number of frames in RESP2.
    Subscription,
    Ends,
}

#[derive(Clone, Debug)]
pub(super) struct Request {
    pub(super) name: Box<str>,
    pub(super) role: Role,
    pub(super) digest: u64,
    pub(super) keys: Box<[u64]>,
    pub(super) effect: Effect,
    /// Digests of a write's words. Empty if the log had no room for them.
    pub(super) words: Box<[u32]>,
}

impl Request {
    /// Whether data is lost if it never arrives.
    pub(super) fn gives_data(&self) -> bool {
        matches!(self.role, Role::Write | Role::MaybeWrite) && self.effect == Effect::Gives
    }
}

/// The kind of reply that the server gave to a request, if any.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ReplyKind {
    None,
    Fine,
    Nil,
    Error,
}

/// A request that passed through the proxy, and what became of it.
#[derive(Clone, Debug)]
pub(super) struct LoggedRequest {
    pub(super) connection: u64,
    pub(super) at: Duration,
    pub(super) request: Request,
    pub(super) answer: ReplyKind,
    /// The client got the whole answer.
    pub(super) is_relayed: bool,
    /// A fault kept it from the server for good.
    pub(super) is_dropped: bool,
    /// If the client did not get the answer, whether that held data; for EXEC, each of its parts.
    pub(super) withheld_data: Box<[bool]>,
}

/// Returns the request, its pairing, and the names that faults match against. `None` for an empty one.
/// `database` is the connection's, which a SELECT changes.
pub(super) fn describe(
    frame: &[u8],
    table: Option<&CommandTable>,
    database: &mut i64,
) -> Option<(Request, Pairing, Vec<String>)> {
    let mut inline = Vec::new();
    if frame.first() != Some(&b'*') {
        encode(
            &mut inline,
            frame
                .split(u8::is_ascii_whitespace)
                .filter(|word| !word.is_empty())
                .collect::<Vec<_>>(),
        );
    }
    let arguments = Arguments::new(if inline.is_empty() { frame } else { &inline });
    let names = vec![command_name(arguments.get(0)?)];
    if names[0] == "SELECT" {
        *database = arguments.get(1).and_then(integer).unwrap_or(*database);
    }
    let is_script = Class::of(arguments.clone()).nature == Nature::Script;
    let own = is_script.then(|| inside_own_script(&arguments)).flatten();
    let role = match (names[0].as_str(), &own, table) {
        _ if is_pop_wait(&arguments) => Role::Harmless,
        ("WATCH", ..) => Role::Watch,
        ("UNWATCH" | "RESET", ..) => Role::Unwatch,
        ("MULTI", ..) => Role::Multi,
        ("EXEC", ..) => Role::Exec,
        ("DISCARD", ..) => Role::Discard,
        ("HDEL", ..) if is_session_gate(&arguments) => Role::Harmless,
        (_, Some((true, _)), _) | ("EVAL_RO" | "EVALSHA_RO" | "FCALL_RO", ..) => Role::Harmless,
        (_, Some((false, _)), _) | ("PUBLISH" | "SPUBLISH", ..) => Role::Write,
        _ if is_script => Role::MaybeWrite,
        (_, _, Some(table)) if table.writes(&arguments) => Role::Write,
        (_, _, Some(_)) | ("AUTH" | "HELLO" | "CLIENT" | "SELECT" | "PING" | "INFO", ..) => {
            Role::Harmless
        }
        (_, _, None) => Role::MaybeWrite,
    };
    let pairing = match names[0].as_str() {
        name if name.ends_with("SUBSCRIBE") => Pairing::Subscription,
        "MONITOR" | "SYNC" | "PSYNC" => Pairing::Ends,
        "CLIENT" if arguments.get(1).is_some_and(|word| word.eq_ignore_ascii_case(b"REPLY")) => {
            Pairing::Ends
        }
        _ => Pairing::OneReply,
    };
    let keys = match table.map(|table| table.keys(&arguments)) {
        Some(Keys::Known(keys)) => keys,
        _ if role == Role::Watch => arguments.clone().skip(1).collect(),
        Some(Keys::Movable) if names[0] == "XREADGROUP" => {
            let mut streams = Vec::new();
            if let Some(table) = table {
                table.each_known_key(&arguments, |key| streams.push(key));
            }
            streams
        }
        _ => Vec::from_iter(arguments.get(1).filter(|_| role != Role::Harmless)),
    };
    // What Verdis keeps for itself is not the program's data, and a script with such a key guards itself.
    let is_own = keys.iter().any(|key| is_own_key(key)) && own.is_none();
    let mut request = Request {
        effect: if is_own { Effect::Tidies } else { Effect::of(&names[0], &arguments) },
        words: Box::default(),
        name: names[0].as_str().into(),
        role,
        digest: digest((*database, arguments.encoded())),
        keys: keys.into_iter().map(|key| digest((*database, key))).collect(),
    };
    if request.gives_data() {
        request.words = words(&arguments);
    }
    let names = fault_names(names, own.map(|(_, inner)| inner), &arguments);
    Some((request, pairing, names))
}

/// The names that faults match. `inner` are those of the commands in a script of Verdis's own.
fn fault_names(
    mut names: Vec<String>,
    inner: Option<Vec<String>>,
    arguments: &Arguments<'_>,
) -> Vec<String> {
    let Some(inner) = inner else {
        return if is_pop_wait(arguments) { vec!["POP-WAIT".to_owned()] } else { names };
    };
    // A fault for a blocking pop is meant for the step that takes its element, and one for EVAL is not.
    if let Some(pop) = arguments.clone().skip_while(|word| *word != b"verdis-pop").nth(1) {
        return vec![command_name(pop)];
    }
    // A fault for EVALSHA is meant for the program's script, and not for the opening of a session.
    if inner.is_empty() && arguments.get(3).is_some_and(is_session_key) {
        names[0] = "SESSION".to_owned();
    }
    names.extend(inner);
    names
}

/// Whether a session sends it in place of a blocking pop. What it takes is not lost with its reply.
fn is_pop_wait(arguments: &Arguments<'_>) -> bool {
    let is_held =
        |word: &[u8]| is_session_key(word) && memchr::memmem::find(word, b":held:").is_some();
    let is_wait = |name: &[u8]| name == b"BLMOVE" || name == b"BLPOP";
    let is_peek = arguments.get(0) == Some(b"BLMOVE")
        && arguments.get(1) == arguments.get(2)
        && arguments.get(3) == arguments.get(4);
    is_peek || (arguments.get(0).is_some_and(is_wait) && arguments.clone().take(3).any(is_held))
}

/// Verdis also tests its rights on each connection, with a key that does not exist.
pub(super) fn is_own_key(key: &[u8]) -> bool {
    key.starts_with(b"verdis:") || (key.len() == 17 && key.starts_with(b"\x01"))
}

/// On Redis 6.2, a session sends this HDEL before each call.
fn is_session_gate(arguments: &Arguments<'_>) -> bool {
    arguments.get(2) == Some(b"gate") && arguments.get(1).is_some_and(is_session_key)
}

fn is_session_key(key: &[u8]) -> bool {
    memchr::memmem::find(key, b"session:").is_some()
        && key.last_chunk::<32>().is_some_and(|id| id.iter().all(u8::is_ascii_hexdigit))
}

/// The library that a CLIENT SETINFO names, if Verdis can stand in for it.
pub(super) fn library(request: &Request, frame: &[u8]) -> Option<&'static str> {
    let is_named = |name: &&str| memchr::memmem::find(frame, name.as_bytes()).is_some();
    ["redis-py", "redis-rs"].into_iter().filter(|_| &*request.name == "CLIENT").find(is_named)
}

pub(super) fn digest(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// For a call of one of Verdis's scripts: whether a receipt guards it, and the commands inside.
pub(super) fn inside_own_script(arguments: &Arguments<'_>) -> Option<(bool, Vec<String>)> {
    #[derive(serde::Deserialize)]
    struct Header {
        mode: String,
        steps: Vec<i64>,
    }
    let keys = usize::try_from(integer(arguments.get(2)?)?).ok()?;
    let mut rest = arguments.clone();
    rest.nth(keys.checked_add(2)?)?;
    if let Some(names) =
        names_in_short_cut(rest.clone()).filter(|_| arguments.get(3).is_some_and(is_session_key))
    {
        return Some((true, names.into_iter().map(command_name).collect()));
    }
    let header: Header = serde_json::from_slice(rest.next()?).ok()?;
    let mut names = Vec::new();
    for size in header.steps.into_iter().filter_map(|size| usize::try_from(size).ok()) {
        let first = rest.next()?;
        names.extend((size > 0).then(|| command_name(first)));
        rest.by_ref().take(size.saturating_sub(1)).for_each(drop);
    }
    Some((header.mode != "audit", names))
}
