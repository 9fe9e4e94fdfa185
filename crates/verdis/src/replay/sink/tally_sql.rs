//! The tables in which the SQL sinks keep a consumer group's tallies.

/// `verdis_tally_keys` says when each of the group's keys in `verdis_replay_keys` was added.
pub(super) const TABLES: &str = "
    CREATE TABLE IF NOT EXISTS verdis_tallies (name TEXT PRIMARY KEY, tally TEXT NOT NULL);
    CREATE TABLE IF NOT EXISTS verdis_tally_keys (job TEXT NOT NULL, key TEXT NOT NULL, millis BIGINT NOT NULL, PRIMARY KEY (job, key));
    CREATE INDEX IF NOT EXISTS verdis_tally_keys_by_age ON verdis_tally_keys (job, millis)";
pub(super) const LOAD: &str = "SELECT tally FROM verdis_tallies WHERE name = $1";
pub(super) const SAVE: &str = "INSERT INTO verdis_tallies (name, tally) VALUES ($1, $2)
    ON CONFLICT (name) DO UPDATE SET tally = excluded.tally";
pub(super) const FORGET_KEYS: [&str; 2] = [
    "DELETE FROM verdis_replay_keys WHERE job = $1
        AND key IN (SELECT key FROM verdis_tally_keys WHERE job = $1 AND millis < $2)",
    "DELETE FROM verdis_tally_keys WHERE job = $1 AND millis < $2",
];
