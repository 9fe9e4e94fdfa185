//! Whether the proxy is of use to a new client.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use verdis::internal::{Probe, Upstream};

const PAUSE: Duration = Duration::from_secs(1);

#[derive(Clone, Debug)]
pub struct Master {
    pub address: String,
    pub is_up: bool,
}

#[derive(Debug, Default)]
pub struct Health {
    masters: Mutex<Vec<Master>>,
    is_draining: AtomicBool,
}

impl Health {
    /// Empty before the first answer, and while the Sentinels name no master.
    pub fn masters(&self) -> Vec<Master> {
        self.masters.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// Why a new client should go elsewhere. One master is enough, since the others cost only their slots.
    pub fn readiness(&self) -> Result<(), &'static str> {
        if self.is_draining.load(Ordering::Relaxed) {
            Err("draining")
        } else if self.masters().iter().any(|master| master.is_up) {
            Ok(())
        } else {
            Err("the server is unreachable")
        }
    }

    pub(crate) fn set_draining(&self) {
        self.is_draining.store(true, Ordering::Relaxed);
    }

    /// Keeps [`masters`](Self::masters) up to date for ever, and logs each change.
    pub async fn watch(&self, upstream: Upstream) {
        let (name, mut probe, mut was_up) = (upstream.to_string(), Probe::new(upstream), true);
        loop {
            let (answer, master) = (probe.ask().await, probe.master());
            let (server, is_up) = (master.as_ref().unwrap_or(&name), answer.is_ok());
            match answer {
                Err(error) if was_up => {
                    let cause = error.cause().as_str();
                    tracing::warn!(server, cause, "the server is unreachable: {error}");
                }
                Ok(()) if !was_up => tracing::warn!(server, "the server is reachable again"),
                _ => {}
            }
            was_up = is_up;
            *self.masters.lock().unwrap_or_else(PoisonError::into_inner) =
                Vec::from_iter(master.map(|address| Master { address, is_up }));
            tokio::time::sleep(PAUSE).await;
        }
    }
}
