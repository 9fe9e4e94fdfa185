//! Makes the Rust in the README and the manual part of `cargo test`.

#![cfg_attr(doctest, doc = include_str!("../../docs/rust.md"))]
#![cfg_attr(doctest, doc = include_str!("../../docs/drill.md"))]
