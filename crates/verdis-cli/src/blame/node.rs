//! Feeds one master's MONITOR output to [`Watches`].

use std::time::{Duration, SystemTime};

use tokio::time::Instant;
use verdis::internal::{Monitor, SeenCommand, Sighting, Stop};

use super::Args;
use super::names::Names;
use super::watches::{AbortReason, Key, Watches, Writer};
use crate::exit::{Exit, Failure};

/// The server buffers all output that has not been read, so falling behind costs it memory.
const MAX_LAG: Duration = Duration::from_secs(3);

/// A transaction that was aborted under WATCH.
pub(super) struct Conflict {
    pub(super) time: SystemTime,
    pub(super) victim_address: String,
    pub(super) victim_name: Option<String>,
    pub(super) key: Key,
    pub(super) reason: AbortReason,
    pub(super) writer: Option<Writer>,
    pub(super) writer_name: Option<String>,
}

/// Takes each EXEC under WATCH: its client's name or address, its keys, and its conflict if any.
type Record<'a> = &'a dyn Fn(&str, &[Key], Option<Conflict>);

pub(super) struct NodeWatcher<'a> {
    monitor: &'a mut Monitor,
    args: &'a Args,
    pub(super) watches: Watches,
    names: Names,
    /// The shortest time that a line has taken to arrive, in seconds. Lag is measured from this,
    /// which cancels out any difference between the two clocks.
    least_delay: Option<f64>,
}

impl<'a> NodeWatcher<'a> {
    pub(super) async fn start(monitor: &'a mut Monitor, args: &'a Args) -> Result<Self, Failure> {
        if args.enable_events {
            monitor.enable_events().await?;
        }
        monitor.start().await?;
        let (mut watches, mut names) = (Watches::default(), Names::default());
        watches.has_events = monitor.has_events;
        names.list(monitor).await;
        Ok(Self { monitor, args, watches, names, least_delay: None })
    }

    pub(super) async fn run(&mut self, stop: &Stop, record: Record<'_>) -> Result<(), Failure> {
        let mut timer = std::pin::pin!(tokio::time::sleep(self.args.duration));
        let mut stopped = std::pin::pin!(stop.requested());
        let mut is_finishing = false;
        loop {
            let seen = tokio::select! {
                biased;
                () = &mut stopped, if !is_finishing => None,
                () = &mut timer => None,
                seen = self.monitor.next() => Some(seen?),
            };
            match seen {
                Some(Some(Sighting::Command(command))) => self.take(&command, record).await?,
                Some(Some(Sighting::Event(event))) => {
                    self.watches.event(event.database, &event.key, &event.name)
                }
                None if !is_finishing => {
                    is_finishing = true;
                    timer.as_mut().reset(Instant::now() + MAX_LAG);
                    self.monitor.finish().await?;
                }
                Some(None) | None => return Ok(()),
            }
        }
    }

    async fn take(&mut self, seen: &SeenCommand, record: Record<'_>) -> Result<(), Failure> {
        self.check_lag(seen.time)?;
        let name = String::from_utf8_lossy(seen.arguments().next().unwrap_or_default())
            .to_ascii_lowercase();
        if matches!(name.as_str(), "client" | "hello") {
            self.names.note(&seen.client, seen.arguments());
        }
        let written = if self.watches.wants_written_keys(&name) {
            self.monitor.written_keys(seen).await?
        } else {
            Vec::new()
        };
        let patterns = &self.args.patterns;
        let is_wanted = |key: &[u8]| {
            patterns.is_empty()
                || patterns.iter().any(|pattern| pattern.matches(&String::from_utf8_lossy(key)))
        };
        let Some(exec) = self.watches.command(seen, &name, &written, is_wanted) else {
            return Ok(());
        };
        let victim_name = self.names.of(&seen.client, self.monitor).await;
        let writer_name =
            match exec.conflict.as_ref().and_then(|(_, suspect)| suspect.writer.as_ref()) {
                Some(writer) => self.names.of(&writer.address, self.monitor).await,
                None => None,
            };
        let conflict = exec.conflict.map(|(key, suspect)| Conflict {
            time: seen.time,
            victim_address: seen.client.clone(),
            victim_name: victim_name.clone(),
            key,
            reason: suspect.reason,
            writer: suspect.writer,
            writer_name,
        });
        record(victim_name.as_ref().unwrap_or(&seen.client), &exec.keys, conflict);
        Ok(())
    }

    fn check_lag(&mut self, ran: SystemTime) -> Result<(), Failure> {
        let delay = ran
            .elapsed()
            .map_or_else(|ahead| -ahead.duration().as_secs_f64(), |delay| delay.as_secs_f64());
        let least =
            *self.least_delay.insert(self.least_delay.map_or(delay, |least| least.min(delay)));
        if delay - least > MAX_LAG.as_secs_f64() {
            let message = format!(
                "stopped, because {} runs commands faster than they can be read here ({MAX_LAG:?} of lag); try when it is less busy",
                self.monitor
            );
            return Err(Failure::new(Exit::Stopped, message));
        }
        Ok(())
    }
}
