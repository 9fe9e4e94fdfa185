//! Reads a tally from the answer of `group.lua`. No I/O.

use super::failure::in_words;
use crate::connection::Delivery;
use crate::resp::Reply;
use crate::streams::sink::tally::{Span, Tally, unreadable};
use crate::verdict::Error;

/// The tally in the script's answer, and the number of the last page that the run `owner` has there.
pub(super) fn parse_tally(delivery: &Delivery, owner: &str) -> Result<(Tally, u64), Error> {
    let (mut tally, mut own_page) = (Tally::default(), 0);
    let fields = delivery.replies().flat_map(Reply::elements).nth(1).ok_or_else(unreadable)?;
    for (name, value) in fields.pairs() {
        let (name, value) = name.as_str().zip(value.as_str()).ok_or_else(unreadable)?;
        match name.split_once(':').unwrap_or((name, "")) {
            ("done", _) => {
                let ids = value.split_whitespace().map(str::parse).collect::<Result<Vec<_>, _>>();
                let ids = ids.map_err(|_| unreadable())?;
                tally.done = ids
                    .chunks_exact(2)
                    .map(|ids| Span { after: ids[0], through: ids[1] })
                    .collect();
            }
            ("pages", _) => tally.pages = value.parse().map_err(|_| unreadable())?,
            ("sample", rank) => {
                let sample = rank.parse().ok().zip(serde_json::from_str(value).ok());
                tally.samples.extend([sample.ok_or_else(unreadable)?]);
            }
            ("partial", id) => {
                let said = in_words(value).0;
                tally.partial.push((id.parse().map_err(|_| unreadable())?, said));
            }
            ("run", run) if run == owner => own_page = value.parse().map_err(|_| unreadable())?,
            _ => {}
        }
    }
    Ok((tally, own_page))
}
