//! The fault proxy.

use pyo3::prelude::*;
use verdis::drill::{self, Fault};

use crate::engine::Engine;
use crate::{invalid, seconds, task};

#[pyclass(module = "verdis._core")]
pub struct Drill {
    /// `None` once it is closed.
    drill: Option<drill::Drill>,
    process: u32,
}

#[pymethods]
impl Drill {
    #[new]
    fn new(py: Python<'_>, engine: &Engine) -> PyResult<Self> {
        let runtime = task::runtime()?;
        let drill = py.detach(|| runtime.block_on(drill::Drill::start(&engine.client)));
        let drill = drill
            .map_err(|error| pyo3::exceptions::PyConnectionError::new_err(error.to_string()))?;
        Ok(Self { drill: Some(drill), process: std::process::id() })
    }

    #[getter]
    fn address(&self) -> PyResult<(String, u16)> {
        self.open().map(|drill| (drill.address().ip().to_string(), drill.address().port()))
    }

    #[getter]
    fn fired(&self) -> PyResult<u64> {
        self.open().map(drill::Drill::fired)
    }

    fn inject(
        &self,
        kind: &str,
        command: &str,
        after: u64,
        times: u64,
        delay: f64,
    ) -> PyResult<()> {
        let fault = match kind {
            "lose_reply" => Fault::lose_reply(command),
            "cut_before" => Fault::cut_before(command),
            "stall" => Fault::stall(command),
            "hold" => Fault::hold(command),
            _ => Fault::delay(command, seconds(delay)?),
        };
        self.open().map(|drill| drill.inject(fault.after(after).times(times)))
    }

    fn cut_at_random(&self, seed: u64, one_in: u32) -> PyResult<()> {
        self.open().map(|drill| drill.inject(Fault::random_cuts(seed, one_in)))
    }

    fn release(&self) -> PyResult<()> {
        self.open().map(drill::Drill::release)
    }

    fn disarm(&self) -> PyResult<()> {
        self.open().map(drill::Drill::disarm)
    }

    fn accept_losses(&self) -> PyResult<()> {
        self.open().map(drill::Drill::accept_losses)
    }

    fn findings(&self, py: Python<'_>) -> PyResult<Vec<(&'static str, String, &'static str, u64)>> {
        let (drill, runtime) = (self.open()?, task::runtime()?);
        py.detach(|| runtime.block_on(drill.settle()));
        let describe = |found: &drill::Finding| {
            let (kind, certainty) = (found.kind().as_str(), found.certainty().as_str());
            (kind, found.command().to_owned(), certainty, found.count())
        };
        Ok(drill.findings().iter().map(describe).collect())
    }

    fn close(&mut self) {
        if self.process != std::process::id() {
            std::mem::forget(self.drill.take());
        }
        self.drill = None;
    }
}

impl Drill {
    fn open(&self) -> PyResult<&drill::Drill> {
        let own = self.drill.as_ref().filter(|_| self.process == std::process::id());
        own.ok_or_else(|| invalid("the fault proxy is closed, or belongs to the parent process"))
    }
}

impl Drop for Drill {
    fn drop(&mut self) {
        self.close();
    }
}
