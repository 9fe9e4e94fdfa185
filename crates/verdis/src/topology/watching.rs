//! The parts that the Sentinel and Cluster watchers share. Both look for a master that has been
//! replaced without knowing it, since such a master confirms writes that will be thrown away.

use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use tokio::task::JoinSet;

use crate::connection::{Address, Connection, Delivery, Purpose, Request, Settings, lock};
use crate::verdict::Error;

/// The pause between two questions to the same server.
pub(super) const POLL: Duration = Duration::from_millis(250);

/// Asks one server about the topology, on a connection that carries nothing else.
pub(super) struct Poller {
    pub(super) settings: Arc<Settings>,
    pub(super) address: Address,
    connection: tokio::sync::Mutex<Option<Arc<Connection>>>,
}

impl Poller {
    pub(super) fn new(settings: Arc<Settings>, address: Address) -> Self {
        Self { settings, address, connection: Default::default() }
    }

    pub(super) async fn ask(&self, request: Request) -> Result<Delivery, Error> {
        let mut open = self.connection.lock().await;
        let connection = match open.clone().filter(|open| open.is_usable()) {
            Some(connection) => connection,
            None => {
                let opened =
                    Connection::open(&self.settings, &self.address, Purpose::database(0), None);
                open.insert(Arc::new(opened.await?)).clone()
            }
        };
        drop(open);
        connection.ask(request).await
    }
}

/// A list of connections that does not keep them open.
#[derive(Default)]
pub(super) struct OpenConnections(Mutex<Vec<Weak<Connection>>>);

impl OpenConnections {
    pub(super) fn add(&self, connection: &Arc<Connection>) {
        let mut list = lock(&self.0);
        list.retain(|open| open.strong_count() > 0);
        list.push(Arc::downgrade(connection));
    }

    /// Ends those that do not lead to `master`.
    pub(super) fn end_all_but(&self, master: Option<&Address>) {
        let mut replaced = self.all();
        replaced.retain(|open| Some(&open.address) != master && open.end_as_replaced());
        if let Some(address) = replaced.first().map(|open| &open.address) {
            tracing::warn!(
                "{address} was replaced as the master; writes that it confirmed last may be lost"
            );
        }
    }

    pub(super) fn all(&self) -> Vec<Arc<Connection>> {
        lock(&self.0).iter().filter_map(Weak::upgrade).collect()
    }
}

/// A task that ends when this is dropped.
#[derive(Default)]
pub(super) struct Background(Mutex<JoinSet<()>>);

impl Background {
    /// Starts `task`, unless an earlier one still runs. That one may have ended with its runtime.
    pub(super) fn keep_running(&self, task: impl Future<Output = ()> + Send + 'static) {
        let mut running = lock(&self.0);
        running.try_join_next();
        if running.is_empty() {
            running.spawn(task);
        }
    }
}
