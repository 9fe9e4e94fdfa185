//! The wire format: frame boundaries, views of replies and command encoding. No I/O.

mod command;
mod quoting;
mod reply;
mod scanner;
#[cfg(test)]
mod tests;

pub use command::Arguments;
pub(crate) use command::{encode, encode_header, encode_string, uppercase};
pub use quoting::unquote;
pub use reply::Reply;
pub(crate) use reply::{Frames, integer, split_header, split_string};
pub(crate) use scanner::Scanner;
