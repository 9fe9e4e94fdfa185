//! Names the lines that failed, and only counts them once the same error has come often.

use verdis::Verdict;
use verdis_jobs::{Row, Run};

use crate::output::{plural, say};

/// This many lines of one kind are named at once.
const NAMED_AT_ONCE: u64 = 5;
/// Up to this many, the others are named at the end.
const NAMED_IN_ALL: u64 = 25;
/// Further kinds count as one.
const MAX_KINDS: usize = 20;

#[derive(Default)]
pub(super) struct Complaints(Vec<SameFailures>);

/// The lines that have one verdict for one reason.
struct SameFailures {
    what: &'static str,
    why: String,
    count: u64,
    held_back: Vec<String>,
}

impl Complaints {
    /// Returns what to say of the line now.
    pub(super) fn add(
        &mut self,
        run: &Run,
        line: u64,
        what: &'static str,
        row: &Row,
    ) -> Option<String> {
        let why =
            if row.verdict == Verdict::Unmet { "the condition was not met" } else { row.text() };
        let place = self
            .0
            .iter()
            .position(|group| group.what == what && group.why == why)
            .unwrap_or(self.0.len().min(MAX_KINDS));
        if place == self.0.len() {
            let (what, why) =
                if place < MAX_KINDS { (what, why) } else { ("not confirmed", "various reasons") };
            self.0.push(SameFailures {
                what,
                why: why.to_owned(),
                count: 0,
                held_back: Vec::new(),
            });
        }
        let group = &mut self.0[place];
        group.count += 1;
        if group.count > NAMED_IN_ALL {
            return None;
        }
        let failure = row.detail.as_deref().filter(|_| row.verdict == Verdict::Failed);
        let why = failure
            .and_then(|detail| detail.message.as_deref())
            .filter(|_| run.options.keeps_values)
            .unwrap_or(why);
        let caution = if failure.is_some_and(|detail| detail.effects_possible) {
            " (it may have changed data first)"
        } else {
            ""
        };
        let text = format!("{}:{line}: {what}: {why}{caution}", run.source.name);
        if group.count <= NAMED_AT_ONCE {
            return Some(text);
        }
        group.held_back.push(text);
        None
    }

    pub(super) fn finish(&self, file: &str) {
        for SameFailures { what, why, count, held_back } in &self.0 {
            if *count <= NAMED_IN_ALL {
                held_back.iter().for_each(say);
            } else {
                let more = plural(count - NAMED_AT_ONCE, "more line");
                say(format_args!(
                    "{file}: {more} ({count} in all; --report names each): {what}: {why}"
                ));
            }
        }
    }
}
