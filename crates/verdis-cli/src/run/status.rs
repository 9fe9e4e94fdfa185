//! Tells what `--check` has found of the file on the server.

use serde_json::{Value, json};
use verdis_jobs::{FileStatus, LineState, Run};

use crate::exit::Exit;
use crate::json::time;
use crate::output::say;

/// Each state's name, and what to say of its lines.
const STATES: [(LineState, &str, &str); 5] = [
    (LineState::Applied, "applied", "applied"),
    (LineState::Failed, "failed", "failed before"),
    (LineState::New, "new", "new"),
    (LineState::Lost, "lost", "lost: the server confirmed these lines, and no longer holds them"),
    (LineState::Unknown, "unknown", "unknown: the server cannot tell whether it holds these lines"),
];

pub(super) fn tell(run: &Run, status: &FileStatus) {
    let file = &run.source.name;
    for (state, _, words) in STATES.into_iter().filter(|_| !status.is_all_new()) {
        if let Some((_, lines)) = status.states.get(&state).filter(|(_, it)| !it.is_empty()) {
            say(format_args!("{file}:{lines}: {words}"));
        }
    }
    if let Some(time) = status.applied_at.and_then(time) {
        say(format_args!("{file} had finished at {time}"));
    }
    let counts = STATES.map(|(state, name, _)| format!("{} {name}", status.count(state)));
    say(format_args!("on the server: {}", counts.join(", ")));
}

pub(super) fn exit(status: &FileStatus) -> Option<Exit> {
    let in_doubt = status.count(LineState::Lost) + status.count(LineState::Unknown);
    (in_doubt > 0).then_some(Exit::Unknown)
}

/// The counts are null if the server was not asked, or keeps nothing of the file.
pub(super) fn json(run: &Run, status: Option<&FileStatus>) -> Value {
    let mut all = json!({
        "file": run.source.name,
        "commands": run.file.lines,
        "bad": run.file.bad_lines.count,
        "applied_at": status.and_then(|status| time(status.applied_at?)),
        "lines": {},
    });
    for (state, name, _) in STATES {
        all[name] = status.map(|status| status.count(state)).into();
        let lines = status.and_then(|status| status.states.get(&state));
        if let Some((_, lines)) = lines.filter(|(_, lines)| !lines.is_empty()) {
            all["lines"][name] = lines.to_string().into();
        }
    }
    all
}
