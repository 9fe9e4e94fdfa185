//! A sink whose type is chosen at run time.

use async_trait::async_trait;

use super::tally::Tallies;
use super::{Checkpoint, Opening, Page, Sink};
use crate::streams::brief_debug;
use crate::streams::entry::{Entry, SinkError};

/// Holds any [`Sink`] under one type, for a program that chooses its sink at run time.
///
/// ```
/// use verdis::replay::sink::{BoxSink, JsonFile, JsonLines};
///
/// fn choose(path: Option<&str>) -> BoxSink<'static> {
///     match path {
///         Some(path) => BoxSink::new(JsonFile::new(path)),
///         None => BoxSink::new(JsonLines::new(std::io::stdout())),
///     }
/// }
/// ```
pub struct BoxSink<'s>(Box<dyn DynSink + 's>);

impl<'s> BoxSink<'s> {
    /// Boxes `sink`, which can also be a `&mut` of one.
    pub fn new(sink: impl Sink + 's) -> Self {
        Self(Box::new(Erased(sink)))
    }
}

/// [`Sink`] with boxed futures, which a trait object needs.
#[async_trait]
trait DynSink: Send {
    async fn deliver(&mut self, page: &mut Page<'_>) -> Result<(), SinkError>;
    fn keeps_checkpoint(&self) -> bool;
    fn target(&self) -> Option<&[u8]>;
    async fn peek(&mut self, job: &str) -> Result<Option<Checkpoint>, SinkError>;
    async fn peek_keys(&mut self, job: &str, keys: &[String]) -> Result<Vec<String>, SinkError>;
    async fn open(&mut self, opening: &Opening<'_>) -> Result<Option<Checkpoint>, SinkError>;
    fn preview(&self, entry: &Entry) -> Result<(), SinkError>;
    fn flush(&mut self) -> Result<Option<String>, SinkError>;
    async fn forget(&mut self, job: &str) -> Result<(), SinkError>;
    fn tallies(&mut self) -> Option<&mut dyn Tallies>;
}

struct Erased<S>(S);

/// Completes the `impl` that starts with `$head`, by handing every call to the sink `$inner`.
macro_rules! forward_sink {
    ([$($head:tt)*] $this:ident => $inner:expr) => { $($head)* {
        async fn deliver(&mut $this, page: &mut Page<'_>) -> Result<(), SinkError> {
            $inner.deliver(page).await
        }

        fn keeps_checkpoint(&$this) -> bool {
            $inner.keeps_checkpoint()
        }

        fn target(&$this) -> Option<&[u8]> {
            $inner.target()
        }

        async fn peek(&mut $this, job: &str) -> Result<Option<Checkpoint>, SinkError> {
            $inner.peek(job).await
        }

        async fn peek_keys(&mut $this, job: &str, keys: &[String]) -> Result<Vec<String>, SinkError> {
            $inner.peek_keys(job, keys).await
        }

        async fn open(&mut $this, opening: &Opening<'_>) -> Result<Option<Checkpoint>, SinkError> {
            $inner.open(opening).await
        }

        fn preview(&$this, entry: &Entry) -> Result<(), SinkError> {
            $inner.preview(entry)
        }

        fn flush(&mut $this) -> Result<Option<String>, SinkError> {
            $inner.flush()
        }

        async fn forget(&mut $this, job: &str) -> Result<(), SinkError> {
            $inner.forget(job).await
        }

        fn tallies(&mut $this) -> Option<&mut dyn Tallies> {
            $inner.tallies()
        }
    }};
}

forward_sink!([#[async_trait] impl<S: Sink> DynSink for Erased<S>] self => self.0);
forward_sink!([impl Sink for BoxSink<'_>] self => self.0);
forward_sink!([impl<S: Sink> Sink for &mut S] self => (**self));

brief_debug!(BoxSink<'s>);
