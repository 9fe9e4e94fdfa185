//! Counts the writes that the server really ran, as MONITOR shows them.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::comparison::Writes;
use super::effect::Effect;
use super::request::{digest, inside_own_script, is_own_key};
use super::{Drill, DrillShared};
use crate::connection::lock;
use crate::monitor::{Monitor, SeenCommand, Sighting};
use crate::verdict::{Cause, Class, CommandTable, Error, Nature, command_name};

const MAX_WRITES: u64 = 2_000_000;

/// A count that is going on.
pub struct Census {
    shared: Arc<DrillShared>,
    end: oneshot::Sender<()>,
    task: JoinSet<Result<Writes, Error>>,
}

/// Which of `redis-py` and `redis-rs` clients have named as their library.
pub fn client_libraries(drill: &Drill) -> Vec<&'static str> {
    lock(&drill.shared.state).libraries.iter().copied().collect()
}

impl Census {
    /// Forgets the drill's traffic so far, and starts to count the writes that the server runs.
    pub async fn start(drill: &Drill) -> Result<Self, Error> {
        let (shared, context) = (drill.shared.clone(), &drill.shared.upstream.context);
        let table = context.topology.table().await?;
        let mut monitor = Monitor::of_masters(context).await?.remove(0);
        monitor.start().await?;
        lock(&shared.state).log.restart();
        let (caller, counts) = Default::default();
        let mut counter = Counter { shared: shared.clone(), table, caller, counts };
        let ((end, mut ended), mut task) = (oneshot::channel(), JoinSet::new());
        task.spawn(async move {
            loop {
                tokio::select! {
                    _ = &mut ended, if !ended.is_terminated() => monitor.finish().await?,
                    sighting = monitor.next() => match sighting? {
                        Some(Sighting::Command(command)) => counter.add(&command)?,
                        Some(Sighting::Event(_)) => {}
                        None => return Ok(counter.into_writes()),
                    },
                }
            }
        });
        Ok(Self { shared, end, task })
    }

    /// The writes that have run until now.
    pub async fn finish(mut self) -> Result<Writes, Error> {
        // A program need not have waited for the replies to its last writes.
        _ = timeout(Duration::from_secs(1), self.shared.clients.closed()).await;
        _ = self.end.send(());
        let limit = self.shared.upstream.context.topology.settings.timeout;
        let ended = timeout(limit, self.task.join_next()).await.map_err(|_| Cause::Timeout)?;
        ended.and_then(Result::ok).ok_or(Cause::Cancelled)?
    }
}

/// The client of the last command, to which the commands of a script belong.
#[derive(Default)]
struct ScriptCaller {
    is_drilled: bool,
    /// The receipt or session of a call of Verdis's own.
    bookkeeping: Option<Vec<u8>>,
}

struct Counter {
    shared: Arc<DrillShared>,
    table: Arc<CommandTable>,
    caller: ScriptCaller,
    /// Those of other clients, and those that came through the drill.
    counts: (Writes, Option<Writes>),
}

impl Counter {
    fn add(&mut self, command: &SeenCommand) -> Result<(), Error> {
        let arguments = command.arguments();
        let nature = Class::of(arguments.clone()).nature;
        if command.client != "lua" {
            let is_guarded =
                nature == Nature::Script && inside_own_script(&arguments).is_some_and(|own| own.0);
            self.caller = ScriptCaller {
                is_drilled: lock(&self.shared.state).sources.contains(&command.client),
                bookkeeping: arguments.get(3).filter(|_| is_guarded).map(<[u8]>::to_vec),
            };
        }
        let writes = if self.caller.is_drilled {
            self.counts.1.get_or_insert_default()
        } else {
            &mut self.counts.0
        };
        let name = command_name(arguments.get(0).unwrap_or_default());
        let key = self.table.first_key(&arguments).ok().flatten().unwrap_or_default();
        // Blocking pops are not counted, since how often a worker polls depends on timing.
        let is_write = (self.table.writes(&arguments) && nature != Nature::Blocking)
            || name.ends_with("PUBLISH");
        let is_own = is_own_key(key) || self.caller.bookkeeping.as_deref() == Some(key);
        if is_write && !is_own {
            let place = command.database;
            let effect = Effect::of(&name, &arguments);
            writes.add(name, effect, digest((place, key)), digest((place, arguments.encoded())));
        }
        match writes.total() {
            ..=MAX_WRITES => Ok(()),
            _ => Err(Error::invalid(format_args!("the server ran more than {MAX_WRITES} writes"))),
        }
    }

    /// Behind NAT or a Unix socket, the server does not show which connections are the drill's.
    fn into_writes(self) -> Writes {
        self.counts.1.unwrap_or(self.counts.0)
    }
}
