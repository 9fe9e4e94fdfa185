//! Gets the source of a script that is called by its digest, and keeps the server's script cache as the
//! caller expects it.

use super::item::{Item, SendMode};
use super::queue::Session;
use super::queued::{ExpectedReply, RequestForm};
use super::{Rules, shape};
use crate::connection::{Request, lock};
use crate::resp::{Arguments, Reply};
use crate::verdict::State;

const NO_SCRIPT: &[u8] = b"NOSCRIPT No matching script. Please use EVAL.";

impl<T> Session<T> {
    /// Looks for the source that the first item lacks. False if the server must answer first.
    ///
    /// Valkey shows it. Elsewhere one lone call gets NOSCRIPT, which makes clients send the source. A
    /// script whose source is still unknown then goes [in a MULTI](super::multi).
    pub(super) fn find_source(&mut self, request: &mut Request) -> bool {
        let item = &mut self.items[0];
        if item.way != SendMode::Unguarded || item.missing_digest().is_none() {
            return true;
        }
        let known = Item::new((), 0, item.wire.clone(), item.block, &self.rules);
        item.with_sources = known.with_sources;
        item.way = known.way;
        let Some(digest) = item.missing_digest().filter(|_| !item.has_asked_for_source) else {
            return true;
        };
        let show = Request::of([b"SCRIPT", &b"SHOW"[..], digest]);
        if can_show(&show, &self.rules) && !lock(&self.rules.scripts).is_missing(digest) {
            request.push_encoded(&show.wire, 1);
            self.due.push_back(ExpectedReply::Source);
            return false;
        }
        if item.is_lone {
            self.give_up_on_source();
        }
        true
    }

    pub(super) fn source_replied(&mut self, reply: Reply<'_>) {
        let Some(item) = self.items.front_mut() else { return };
        if let Some(source) = reply.as_bytes() {
            lock(&self.rules.scripts).learn(source);
        }
        item.has_asked_for_source = true;
        if reply.as_error().is_some_and(|line| State::of(line).is_none()) {
            self.give_up_on_source();
        }
    }

    fn give_up_on_source(&mut self) {
        let item = &mut self.items[0];
        let Some(digest) = item.missing_digest() else { return };
        let is_first_time = lock(&self.rules.scripts).note_missing(digest);
        if is_first_time && item.is_lone && self.rules.asks_for_sources {
            item.way = SendMode::Answered(shape::refused(None, NO_SCRIPT).into());
        }
    }

    /// A script that has run is in the server's cache, and SCRIPT EXISTS or EVALSHA_RO may count on that.
    pub(super) fn cache_scripts(&self, request: &mut Request) {
        let queued = &self.requests[self.sent.requests];
        let items = self.items.range(self.sent.items..).take(queued.items);
        let is_in_script = |item: &&Item<T>| {
            item.with_sources.is_some()
                && !item.in_multi
                && matches!(queued.form, RequestForm::Call(_))
        };
        for item in items.filter(is_in_script) {
            for command in item.commands() {
                let scripts = lock(&self.rules.scripts);
                if let Some(script) = scripts.of(&command)
                    && (scripts.has_room() || scripts.can_paste(script))
                    && self.rules.note_script_sent(&script.digest)
                {
                    request.push(["SCRIPT", "LOAD", &script.source]);
                }
            }
        }
    }
}

fn can_show(show: &Request, rules: &Rules) -> bool {
    rules.table().is_some_and(|table| table.has_subcommand(&Arguments::new(&show.wire)))
}

impl<T> Item<T> {
    /// The digest of a script in it whose source is not known.
    fn missing_digest(&self) -> Option<&[u8]> {
        self.commands().find_map(|mut command| {
            command.next().filter(|name| name.eq_ignore_ascii_case(b"EVALSHA"))?;
            command.next().filter(|digest| digest.len() == 40)
        })
    }

    /// Lets later calls paste the scripts that have run. `replies` are those that the caller gets.
    pub(super) fn note_scripts(&self, replies: &[u8], rules: &Rules) {
        if self.with_sources.is_none() {
            return;
        }
        let Some(last) = crate::resp::Frames::new(replies).last() else { return };
        let own: Vec<_> = if self.block.is_some() { last.elements().collect() } else { vec![last] };
        for (command, reply) in self.commands().zip(own) {
            if reply.as_error().is_none() {
                lock(&rules.scripts).note_success(&command);
            }
        }
    }
}
