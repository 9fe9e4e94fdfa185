//! What blocking pops need besides their own connection.

use std::sync::Arc;

use pyo3::prelude::*;
use verdis::internal::{PutBack, Setup, Upstream, Watcher};

use crate::engine::Engine;
use crate::{invalid, task};

/// The watchers of one server, whose connections belong to the background thread.
#[pyclass(frozen, module = "verdis._core")]
pub struct Watchers {
    upstream: Upstream,
}

#[pymethods]
impl Watchers {
    #[new]
    fn new(engine: &Engine) -> PyResult<Self> {
        let upstream = Upstream::of(&engine.client).map_err(invalid)?;
        Ok(Self { upstream })
    }
}

impl Watchers {
    pub fn get(&self, setup: &Setup) -> PyResult<Option<Arc<Watcher>>> {
        let _entered = task::runtime()?.enter();
        Ok(self.upstream.watcher(None, setup))
    }
}

/// Elements that were taken for a caller who has gone.
#[pyclass(frozen, module = "verdis._core")]
pub struct PutBacks(pub Vec<PutBack>);
