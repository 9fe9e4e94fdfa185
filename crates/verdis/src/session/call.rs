//! Writes one call of a session's script.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};

use serde::{Serialize, Serializer};

use super::item::{Item, each_key};
use super::{Rules, shape, short_cut};
use crate::connection::{Request, lock};
use crate::receipt::{Host, Script, Steps, UserScript};
use crate::verdict::Class;

const SHORT_CUT: &str = include_str!("short_cut.lua");
const SCRIPT_CUT: &str = include_str!("script_cut.lua");
const LIFETIMES: &str = include_str!("../receipt/lifetime.lua");
const USER_SCRIPTS: &str = include_str!("../receipt/user_script.lua");
const SESSION: &str = include_str!("session.lua");

static SCRIPT: LazyLock<Script> =
    LazyLock::new(|| Script::with_short_cut(SHORT_CUT, &[LIFETIMES, SESSION].concat()));
/// For calls that run a user's script, or need its way of encoding replies.
static HOST: LazyLock<Script> = LazyLock::new(|| {
    Script::with_short_cut(SCRIPT_CUT, &[LIFETIMES, USER_SCRIPTS, SESSION].concat())
});

/// How a key without a TTL of its own expires. See `lifetime.lua`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Expiry {
    Fields,
    Index,
}

/// How calls are written for the present connection.
#[derive(Clone, Copy, Debug)]
pub(super) struct CallEncoding {
    pub(super) database: i64,
    pub(super) is_resp3: bool,
    pub(super) declares_keys: bool,
    /// The call carries the script's text, and not its digest.
    pub(super) sends_script: bool,
}

/// What `session.lua` is told about a call.
#[derive(Default, Serialize)]
pub(super) struct Header<'a> {
    pub(super) mode: &'static str,
    #[serde(skip_serializing_if = "Option::is_none", serialize_with = "as_text")]
    pub(super) previous: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none", serialize_with = "as_text")]
    pub(super) number: Option<u64>,
    #[serde(skip_serializing_if = "str::is_empty")]
    pub(super) field: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) ttl: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) way: Option<Expiry>,
    #[serde(skip_serializing_if = "str::is_empty")]
    pub(super) index: &'a str,
    /// Fields whose long replies are no longer needed.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) clear: Vec<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) db: Option<i64>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(super) gated: bool,
    #[serde(skip)]
    pub(super) is_first_copy: bool,
}

/// Lua would write a large number back with an exponent.
fn as_text<S: Serializer>(number: &Option<u64>, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(itoa::Buffer::new().format(number.unwrap_or(0)))
}

#[derive(Serialize)]
struct Call<'a> {
    #[serde(flatten)]
    header: Header<'a>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    resp3: bool,
    /// Its one command is a user's script, and the position moves only after that.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    lone: bool,
    /// The steps, counted from 1, whose commands must answer in RESP3.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    in_resp3: BTreeMap<usize, bool>,
    #[serde(flatten)]
    steps: Steps<'a>,
}

impl<'a> Header<'a> {
    fn call(self) -> Call<'a> {
        let (in_resp3, steps) = Default::default();
        Call { header: self, resp3: false, lone: false, in_resp3, steps }
    }

    /// Writes a call without commands.
    pub(super) fn encode_empty(self, keys: &[&[u8]], sends_script: bool, request: &mut Request) {
        let call = self.call();
        call.steps.encode(SCRIPT.invocation(!sends_script), keys, &call, request);
    }

    /// Writes a call of `items` for the session `key`. Returns whether it takes the short cut.
    pub(super) fn encode<'b: 'a, T: 'b>(
        mut self,
        key: &[u8],
        items: impl Iterator<Item = &'b Item<T>> + Clone,
        (rules, dialect): (&Rules, CallEncoding),
        request: &mut Request,
    ) -> bool {
        let commands = items.clone().flat_map(Item::commands);
        // While a slot migrates, a key that one command removes is refused to the next.
        let removes_keys = rules.is_cluster && {
            let but_last = commands.clone().zip(commands.clone().skip(1));
            !dialect.declares_keys || but_last.map(|(one, _)| one).any(Class::can_remove_key)
        };
        let may_be_short = self.is_first_copy
            && !(self.gated || removes_keys)
            && self.clear.is_empty()
            && (self.ttl.is_none() || self.way == Some(Expiry::Fields))
            && dialect.declares_keys;
        if may_be_short && items.clone().all(|item| item.is_simple && item.block.is_none()) {
            let invocation = SCRIPT.invocation(!dialect.sends_script);
            short_cut::encode(invocation, (key, &self), commands, rules, request);
            return true;
        }

        self.mode = "session";
        let (script, can_paste) = first_script(items.clone(), rules).unzip();
        let pasted = script.as_deref().filter(|_| can_paste == Some(true));
        let is_lone = items.clone().count() == 1 && items.clone().all(Item::is_lone_script);
        if let (Some(user), Some(eval)) = (pasted, commands.clone().next())
            && (may_be_short && is_lone && !user.source.starts_with("#!"))
        {
            let wrapper = user.wrapper(Host::Session, &HOST);
            let is_loaded = !rules.note_script_sent(&wrapper.sha1) && !dialect.sends_script;
            let invocation = wrapper.invocation(is_loaded);
            short_cut::encode_script(invocation, (key, &self), (eval, user), dialect, request);
            return true;
        }
        let mut call = self.call();
        // The server checks a script with a shebang at its start, and only a write can stand in for that.
        // Before Redis 7 a script cannot ask the ACL, so a resend must show that it may write the position.
        call.lone = is_lone
            && script.as_ref().is_some_and(|one| !one.may_publish && !one.source.starts_with("#!"))
            && (call.header.is_first_copy || !call.header.gated);
        call.steps.removes_keys = removes_keys;
        call.steps.pasted = pasted;
        let mut keys = vec![key];
        for item in items {
            if let Some(len @ 1..) = item.block {
                call.steps.group(len);
            }
            for command in item.commands() {
                call.steps.command(&command);
                if dialect.is_resp3 && shape::needs_resp3(&command, rules) {
                    call.in_resp3.insert(call.steps.sizes.len(), true);
                }
                if dialect.declares_keys {
                    each_key(&command, rules, |key| {
                        keys.extend(Some(key).filter(|key| keys.last() != Some(key)))
                    });
                }
            }
        }
        call.steps.scripts |= !call.in_resp3.is_empty();
        let (mut script, mut is_loaded) = (&*SCRIPT, !dialect.sends_script);
        if call.steps.scripts {
            call.header.db = Some(dialect.database);
            call.resp3 = dialect.is_resp3;
            script = pasted.map_or(&*HOST, |user| user.wrapper(Host::Session, &HOST));
            is_loaded &= !rules.note_script_sent(&script.sha1);
        }
        call.steps.encode(script.invocation(is_loaded), &keys, &call, request);
        false
    }
}

/// The first user's script among `items`, and whether it can be pasted into the session's.
fn first_script<'a, T: 'a>(
    items: impl Iterator<Item = &'a Item<T>>,
    rules: &Rules,
) -> Option<(Arc<UserScript>, bool)> {
    let mut commands = items.filter(|item| item.with_sources.is_some()).flat_map(Item::commands);
    commands.find_map(|command| {
        let scripts = lock(&rules.scripts);
        scripts.of(&command).map(|script| (script.clone(), scripts.can_paste(script)))
    })
}

#[cfg(test)]
mod tests {
    /// A client that has not logged in must get NOAUTH. For a longer argument the server hangs up instead.
    #[test]
    fn the_script_is_short_enough_for_a_connection_that_has_not_logged_in() {
        assert!(super::SCRIPT.body.len() <= 16_384, "{}", super::SCRIPT.body.len());
    }
}
