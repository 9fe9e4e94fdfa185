//! Encodes one call of the receipt script.

use std::borrow::Cow;

use serde::ser::SerializeSeq;
use serde::{Serialize, Serializer};

use super::{Baseline, CursorMove, Host, Receipts, SCRIPT, Steps, index_key, millis};
use crate::connection::Request;
use crate::receipt::Records;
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

impl Mode {
    pub(crate) fn runs_commands(self) -> bool {
        matches!(self, Self::Once | Self::Sequence | Self::Audit)
    }
}

/// A command or group that has a receipt, and an answer, of its own.
#[derive(Debug, Default)]
pub(crate) struct Unit {
    /// How many of the call's steps are its own.
    pub(crate) steps: usize,
    /// `CALL.ATTEMPT`: who sends it.
    pub(crate) caller: String,
    /// Empty for a transaction, whose commands can differ between attempts.
    pub(crate) fingerprint: String,
    /// If every command fails, nothing has changed.
    pub(crate) is_clean: bool,
    pub(crate) supersedes: bool,
    /// An encoded [`StoredConditions`](super::About), or nothing.
    pub(crate) conditions: String,
}

impl Unit {
    pub(crate) fn sent_by(call: &str, attempt: u32) -> Self {
        Self { caller: [call, itoa::Buffer::new().format(attempt)].join("."), ..Self::default() }
    }
}

/// As one flat list, which Lua reads much faster than a list or map for each.
fn flat_units<S: Serializer>(units: &[Unit], serializer: S) -> Result<S::Ok, S::Error> {
    let mut list = serializer.serialize_seq(None)?;
    for unit in units {
        list.serialize_element(&unit.steps)?;
        list.serialize_element(&unit.caller)?;
        list.serialize_element(&unit.fingerprint)?;
        list.serialize_element(&unit.is_clean)?;
        list.serialize_element(&unit.supersedes)?;
        list.serialize_element(&unit.conditions)?;
    }
    list.end()
}

/// One call. Absent options are left out of its header, because JSON's null is truthy in Lua.
#[derive(Debug, Serialize)]
pub(crate) struct ReceiptCall<'a> {
    pub(crate) mode: Mode,
    db: i64,
    pub(crate) ttl: u64,
    index: String,
    max_bytes: usize,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    never_evicts: bool,
    /// An earlier copy may have run.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(crate) again: bool,
    /// WAIT follows.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(crate) touch: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(crate) has_all_keys: bool,
    #[serde(flatten)]
    pub(crate) baseline: Option<&'a Baseline>,
    #[serde(flatten)]
    pub(crate) place: Option<&'a CursorMove>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) audit: Option<Records<'a>>,
    #[serde(serialize_with = "flat_units")]
    pub(crate) units: Vec<Unit>,
    #[serde(flatten)]
    pub(crate) steps: Steps<'a>,
    /// First a receipt per unit, then every other key that the script touches.
    #[serde(skip)]
    pub(crate) keys: Vec<Cow<'a, [u8]>>,
}

impl ReceiptCall<'_> {
    pub(crate) fn new(receipts: &Receipts, mode: Mode, database: i64, slot: Option<u16>) -> Self {
        Self {
            mode,
            db: database,
            ttl: millis(receipts.ttl),
            index: index_key(&receipts.prefix, slot),
            max_bytes: receipts.max_bytes,
            never_evicts: receipts.never_evicts,
            again: false,
            touch: false,
            has_all_keys: false,
            baseline: None,
            place: None,
            audit: None,
            units: Vec::new(),
            steps: Steps::default(),
            keys: Vec::new(),
        }
    }

    pub(crate) fn encode(&self, is_loaded: bool, request: &mut Request) {
        let is_loaded =
            is_loaded && self.steps.pasted.is_none_or(|user| user.has_wrapper(Host::Receipts));
        let script =
            self.steps.pasted.map_or(&*SCRIPT, |user| user.wrapper(Host::Receipts, &SCRIPT));
        self.steps.encode(script.invocation(is_loaded), &self.keys, self, request);
    }
}

/// Identifies commands and their database. The letter case of a command's name does not count.
pub(crate) fn fingerprint<'a>(
    database: i64,
    commands: impl Iterator<Item = Arguments<'a>>,
) -> String {
    // Short pieces are gathered, which hashes several times faster. Long ones are not copied.
    const GATHERED_BYTES: usize = 64 << 10;
    let (mut hasher, mut gathered) = (blake3::Hasher::new(), Vec::with_capacity(128));
    gathered.extend_from_slice(itoa::Buffer::new().format(database).as_bytes());
    gathered.push(b'\n');
    for mut arguments in commands {
        encode_header(&mut gathered, b'*', arguments.len());
        let start = gathered.len();
        encode_string(&mut gathered, arguments.next().unwrap_or_default());
        gathered[start..].make_ascii_uppercase();
        if gathered.len() + arguments.encoded().len() > GATHERED_BYTES {
            hasher.update(&gathered).update(arguments.encoded());
            gathered.clear();
        } else {
            gathered.extend_from_slice(arguments.encoded());
        }
    }
    hasher.update(&gathered).finalize().to_hex()[..32].to_owned()
}
