//! Finds out from MONITOR who breaks whose WATCH.
