//! Command files: checking them, sending them, and resuming them as jobs.
