//! Whether the proxy is of use to a new client.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use futures_util::future::join_all;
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
        let (name, mut probes, mut down) = (upstream.to_string(), Vec::new(), Vec::new());
        loop {
            if upstream.layout().is_none() && !down.is_empty() {
                _ = upstream.check().await;
            }
            probes = Probe::for_masters(&upstream, probes);
            let answers = join_all(probes.iter_mut().map(Probe::ask)).await;
            let (was_down, mut masters) = (std::mem::take(&mut down), Vec::new());
            for (probe, answer) in probes.iter().zip(answers) {
                let (master, is_up) = (probe.master(), answer.is_ok());
                let server = master.as_ref().unwrap_or(&name);
                // Behind Sentinel, the next master ends the outage of the last.
                let subject = if probes.len() == 1 { &name } else { server };
                match answer {
                    Err(error) if !was_down.contains(subject) => {
                        let cause = error.cause().as_str();
                        tracing::warn!(server, cause, "the server is unreachable: {error}");
                    }
                    Ok(()) if was_down.contains(subject) => {
                        tracing::warn!(server, "the server is reachable again");
                    }
                    _ => {}
                }
                down.extend((!is_up).then(|| subject.clone()));
                masters.extend(master.map(|address| Master { address, is_up }));
            }
            *self.masters.lock().unwrap_or_else(PoisonError::into_inner) = masters;
            tokio::time::sleep(PAUSE).await;
        }
    }
}
