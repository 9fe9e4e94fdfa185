//! Makes the Rust in the README and the manual part of `cargo test`.

#![cfg_attr(doctest, doc = include_str!("../../README.md"))]
#![cfg_attr(doctest, doc = include_str!("../../docs/batches.md"))]
#![cfg_attr(doctest, doc = include_str!("../../docs/sessions.md"))]
#![cfg_attr(doctest, doc = include_str!("../../docs/once.md"))]
#![cfg_attr(doctest, doc = include_str!("../../docs/transactions.md"))]
#![cfg_attr(doctest, doc = include_str!("../../docs/replay.md"))]
#![cfg_attr(doctest, doc = include_str!("../../docs/payloads.md"))]
#![cfg_attr(doctest, doc = include_str!("../../docs/streams.md"))]
#![cfg_attr(doctest, doc = include_str!("../../docs/consume.md"))]
#![cfg_attr(doctest, doc = include_str!("../../docs/drill-and-blame.md"))]
#![cfg_attr(doctest, doc = include_str!("../../docs/deployment.md"))]
#![cfg_attr(doctest, doc = include_str!("../../docs/switching.md"))]
