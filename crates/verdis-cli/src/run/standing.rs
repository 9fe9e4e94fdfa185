//! Tells what `--check` has found of the file on the server.

use serde_json::{Value, json};
use verdis_jobs::{LineState, Run, Standing};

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

pub(super) fn tell(run: &Run, standing: &Standing) {
    let file = &run.source.name;
    for (state, _, words) in STATES.into_iter().filter(|_| !standing.is_all_new()) {
        if let Some((_, lines)) = standing.states.get(&state).filter(|(_, it)| !it.is_empty()) {
            say(format_args!("{file}:{lines}: {words}"));
        }
    }
    if let Some(time) = standing.applied_at.and_then(time) {
        say(format_args!("{file} had finished at {time}"));
    }
    let counts = STATES.map(|(state, name, _)| format!("{} {name}", standing.count(state)));
    say(format_args!("on the server: {}", counts.join(", ")));
}

pub(super) fn exit(standing: &Standing) -> Option<Exit> {
    let in_doubt = standing.count(LineState::Lost) + standing.count(LineState::Unknown);
    (in_doubt > 0).then_some(Exit::Unknown)
}

/// The counts are null if the server was not asked, or keeps nothing of the file.
pub(super) fn json(run: &Run, standing: Option<&Standing>) -> Value {
    let mut all = json!({
        "file": run.source.name,
        "commands": run.lines,
        "bad": run.bad_lines.count,
        "applied_at": standing.and_then(|standing| time(standing.applied_at?)),
        "lines": {},
    });
    for (state, name, _) in STATES {
        all[name] = standing.map(|standing| standing.count(state)).into();
        let lines = standing.and_then(|standing| standing.states.get(&state));
        if let Some((_, lines)) = lines.filter(|(_, lines)| !lines.is_empty()) {
            all["lines"][name] = lines.to_string().into();
        }
    }
    all
}
