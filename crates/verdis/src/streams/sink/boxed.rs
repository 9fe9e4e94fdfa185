//! A sink whose type is chosen at run time.

use std::fmt;

use futures_util::future::BoxFuture;

use super::tally::Tallies;
use super::{Checkpoint, Opening, Page, Sink};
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

type Call<'a, T> = BoxFuture<'a, Result<T, SinkError>>;

/// [`Sink`] with boxed futures, which a trait object needs.
trait DynSink: Send {
    fn deliver<'a>(&'a mut self, page: &'a mut Page<'_>) -> Call<'a, ()>;
    fn keeps_checkpoint(&self) -> bool;
    fn target(&self) -> Option<&[u8]>;
    fn peek<'a>(&'a mut self, job: &'a str) -> Call<'a, Option<Checkpoint>>;
    fn peek_keys<'a>(&'a mut self, job: &'a str, keys: &'a [String]) -> Call<'a, Vec<String>>;
    fn open<'a>(&'a mut self, opening: &'a Opening<'_>) -> Call<'a, Option<Checkpoint>>;
    fn preview(&self, entry: &Entry) -> Result<(), SinkError>;
    fn flush(&mut self) -> Result<Option<String>, SinkError>;
    fn forget<'a>(&'a mut self, job: &'a str) -> Call<'a, ()>;
    fn tallies(&mut self) -> Option<&mut dyn Tallies>;
}

struct Erased<S>(S);

impl<S: Sink> DynSink for Erased<S> {
    fn deliver<'a>(&'a mut self, page: &'a mut Page<'_>) -> Call<'a, ()> {
        Box::pin(self.0.deliver(page))
    }

    fn keeps_checkpoint(&self) -> bool {
        self.0.keeps_checkpoint()
    }

    fn target(&self) -> Option<&[u8]> {
        self.0.target()
    }

    fn peek<'a>(&'a mut self, job: &'a str) -> Call<'a, Option<Checkpoint>> {
        Box::pin(self.0.peek(job))
    }

    fn peek_keys<'a>(&'a mut self, job: &'a str, keys: &'a [String]) -> Call<'a, Vec<String>> {
        Box::pin(self.0.peek_keys(job, keys))
    }

    fn open<'a>(&'a mut self, opening: &'a Opening<'_>) -> Call<'a, Option<Checkpoint>> {
        Box::pin(self.0.open(opening))
    }

    fn preview(&self, entry: &Entry) -> Result<(), SinkError> {
        self.0.preview(entry)
    }

    fn flush(&mut self) -> Result<Option<String>, SinkError> {
        self.0.flush()
    }

    fn forget<'a>(&'a mut self, job: &'a str) -> Call<'a, ()> {
        Box::pin(self.0.forget(job))
    }

    fn tallies(&mut self) -> Option<&mut dyn Tallies> {
        self.0.tallies()
    }
}

/// Implements [`Sink`] by handing every call to the sink that `$inner` reaches.
macro_rules! forward_sink {
    ($this:ident => $inner:expr) => {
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
    };
}

impl Sink for BoxSink<'_> {
    forward_sink!(self => self.0);
}

impl<S: Sink> Sink for &mut S {
    forward_sink!(self => (**self));
}

impl fmt::Debug for BoxSink<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BoxSink").finish_non_exhaustive()
    }
}
