//! Replays as jobs in the state file, with their sinks and dead letters.
