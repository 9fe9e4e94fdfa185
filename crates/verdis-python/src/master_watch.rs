//! What the Sentinels say, for connections whose socket is Python's.

use pyo3::prelude::*;
use verdis::upstream::Upstream;

use crate::engine::Engine;
use crate::{invalid, task};

#[pyclass(frozen, module = "verdis._core")]
pub struct MasterWatch {
    upstream: Upstream,
    process: u32,
}

#[pymethods]
impl MasterWatch {
    #[new]
    fn new(engine: &Engine) -> PyResult<Self> {
        let upstream = Upstream::of(&engine.client).map_err(invalid)?;
        let _entered = task::runtime()?.enter();
        upstream.watch_sentinels();
        Ok(Self { upstream, process: std::process::id() })
    }

    fn glance(&self) -> (Option<(String, u16)>, bool) {
        self.upstream.glance()
    }
}

impl Drop for MasterWatch {
    /// A forked child must not stop the work of its parent's runtime, whose locks may be held.
    fn drop(&mut self) {
        if self.process != std::process::id() {
            std::mem::forget(self.upstream.clone());
        }
    }
}
