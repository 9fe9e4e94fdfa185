//! Encodes one call of the receipt script.

use serde::Serialize;

use super::{Guard, Place, Receipts, SCRIPT, millis};
use crate::connection::Request;
use crate::resp::{Arguments, encode_header, encode_string};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Mode {
    /// Run the commands unless the receipt exists.
    Once,
    /// Only read the receipt.
    Look,
    /// Block the id unless the receipt exists.
    Void,
    /// Block this call, and leave the id free for others.
    Fence,
    /// Run the commands if the cursor names their predecessor.
    Sequence,
    /// Run the commands with no receipt, for the audit trail's sake.
    Audit,
}

/// Commands laid out as `commands.lua` reads them.
#[derive(Debug, Default)]
pub(crate) struct Steps {
    pub(crate) sizes: Vec<i64>,
    arguments: usize,
    wire: Vec<u8>,
}

impl Steps {
    pub(crate) fn command(&mut self, arguments: &Arguments<'_>) {
        self.sizes.push(i64::try_from(arguments.len()).unwrap_or(i64::MAX));
        self.arguments += arguments.len();
        self.wire.extend_from_slice(arguments.encoded());
    }

    /// Announces that the next `len` commands are one group.
    pub(crate) fn group(&mut self, len: usize) {
        self.sizes.push(-i64::try_from(len).unwrap_or(i64::MAX));
    }

    /// Stands in for a command of a refused group: the one at fault, or with `None` a neighbour.
    pub(crate) fn rejected(&mut self, error: Option<&str>) {
        let reply = error
            .map_or_else(|| "_\r\n".to_owned(), |error| format!("!{}\r\n{error}\r\n", error.len()));
        self.text(reply.as_bytes());
        self.sizes.push(0);
    }

    /// An argument that is no step.
    pub(crate) fn text(&mut self, text: &[u8]) {
        self.arguments += 1;
        encode_string(&mut self.wire, text);
    }

    /// Appends `EVAL[SHA] script numkeys keys... header arguments...` to `request`.
    pub(crate) fn encode(
        &self,
        invocation: [&str; 2],
        keys: &[Vec<u8>],
        header: &impl Serialize,
        request: &mut Request,
    ) {
        let wire = &mut request.wire;
        encode_header(wire, b'*', 4 + keys.len() + self.arguments);
        invocation.iter().for_each(|word| encode_string(wire, word.as_bytes()));
        encode_string(wire, itoa::Buffer::new().format(keys.len()).as_bytes());
        keys.iter().for_each(|key| encode_string(wire, key));
        // Headers hold only strings, numbers and maps with string keys, which cannot fail.
        encode_string(wire, &serde_json::to_vec(header).unwrap_or_default());
        request.push_encoded(&self.wire, 1);
    }
}

/// The header of a call. Absent options are left out, because JSON's null is truthy in Lua.
#[derive(Debug, Serialize)]
pub(crate) struct Call<'a> {
    mode: Mode,
    db: i64,
    ttl: u64,
    max_bytes: usize,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    never_evicts: bool,
    /// Names the caller across all its attempts.
    call: &'a str,
    pub(crate) attempt: u32,
    /// An earlier copy may have run.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(crate) again: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(crate) supersede: bool,
    /// If every command fails, nothing has changed.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(crate) clean: bool,
    /// WAIT follows.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(crate) touch: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) fingerprint: Option<String>,
    #[serde(flatten)]
    pub(crate) guard: Option<&'a Guard>,
    #[serde(flatten)]
    pub(crate) place: Option<&'a Place>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) audit: Option<serde_json::Value>,
    #[serde(skip)]
    pub(crate) keys: Vec<Vec<u8>>,
}

impl<'a> Call<'a> {
    pub(crate) fn new(receipts: &Receipts, mode: Mode, database: i64, call: &'a str) -> Self {
        Self {
            mode,
            db: database,
            ttl: millis(receipts.ttl),
            max_bytes: receipts.max_bytes,
            never_evicts: receipts.never_evicts,
            call,
            attempt: 0,
            again: false,
            supersede: false,
            clean: false,
            touch: false,
            fingerprint: None,
            guard: None,
            place: None,
            audit: None,
            keys: Vec::new(),
        }
    }

    pub(crate) fn encode(&self, steps: &Steps, is_loaded: bool, request: &mut Request) {
        #[derive(Serialize)]
        struct Header<'a> {
            #[serde(flatten)]
            call: &'a Call<'a>,
            steps: &'a [i64],
        }
        let header = Header { call: self, steps: &steps.sizes };
        steps.encode(SCRIPT.invocation(is_loaded), &self.keys, &header, request);
    }
}

/// Identifies commands and their database. The letter case of a command's name does not count.
pub(crate) fn fingerprint<'a>(
    database: i64,
    commands: impl Iterator<Item = Arguments<'a>>,
) -> String {
    // Hashing one buffer is several times faster than hashing many short pieces.
    let mut canonical = format!("{database}\n").into_bytes();
    for mut arguments in commands {
        encode_header(&mut canonical, b'*', arguments.len());
        let start = canonical.len();
        encode_string(&mut canonical, arguments.next().unwrap_or_default());
        canonical[start..].make_ascii_uppercase();
        canonical.extend_from_slice(arguments.encoded());
    }
    blake3::hash(&canonical).to_hex()[..32].to_owned()
}
