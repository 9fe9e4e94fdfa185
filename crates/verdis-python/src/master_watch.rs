//! What the Sentinels say, for connections whose socket is Python's.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use pyo3::prelude::*;
use verdis::internal::{Upstream, Witness};

use crate::engine::Engine;
use crate::{invalid, task};

/// A watch that nobody has looked at for this long ends, so that idle processes leave the Sentinels alone.
const IDLE: Duration = Duration::from_secs(10);

/// The work belongs to a task of the background thread, which a forked child therefore leaves alone.
#[pyclass(frozen, module = "verdis._core")]
pub struct MasterWatch(Weak<Watching>);

struct Watching {
    upstream: Upstream,
    /// Set once the Sentinels have first been asked, to the reason if none has answered.
    first_failure: OnceLock<Option<String>>,
    is_used: AtomicBool,
}

/// The master's host and port, whether writes may go, and why the Sentinels could not be asked at first.
type Glance = (Option<(String, u16)>, bool, Option<String>);

impl MasterWatch {
    pub fn witness(&self, host: String, port: u16) -> Option<Witness> {
        self.0.upgrade()?.upstream.witness(host, port)
    }
}

#[pymethods]
impl MasterWatch {
    #[new]
    fn new(engine: &Engine) -> PyResult<Self> {
        let upstream = Upstream::of(&engine.client).map_err(invalid)?;
        let watching =
            Arc::new(Watching { upstream, first_failure: OnceLock::new(), is_used: true.into() });
        let watch = Self(Arc::downgrade(&watching));
        task::runtime()?.spawn(async move {
            let failure = watching.upstream.watch_sentinels().await.err();
            _ = watching.first_failure.set(failure.map(|error| error.to_string()));
            while watching.is_used.swap(false, Relaxed) {
                tokio::time::sleep(IDLE).await;
            }
        });
        Ok(watch)
    }

    /// `None` once the watch has ended.
    fn glance(&self) -> Option<Glance> {
        let watching = self.0.upgrade()?;
        watching.is_used.store(true, Relaxed);
        let (master, allows_writes) = watching.upstream.glance();
        let first = watching.first_failure.get();
        Some((master, allows_writes && first.is_some(), first.cloned().flatten()))
    }
}
