//! What `replay` and `consume` share: the flags of filters and sinks, the sinks, and the dead letter.

pub(crate) mod dead_letter;
pub(crate) mod destination;
mod exec;
mod filter_args;
mod server;
mod sink_args;
pub(crate) mod stdout;

use serde_json::{Value, json};
use verdis::replay::Gap;

pub(crate) use destination::Destination;
pub(crate) use filter_args::FilterArgs;
pub(crate) use server::{Server, reach};
pub(crate) use sink_args::SinkArgs;

/// Applies the flags that both commands have to a `Replay` or a `Consume`.
macro_rules! configure {
    ($kind:ident, $run:expr, $args:expr, $stop:expr) => {{
        let (filter, delivery, stop) = (&$args.filter, &$args.delivery, $stop.clone());
        let mut run = $run
            .concurrency(delivery.concurrency.into())
            .page_entries($crate::values::size(delivery.count))
            .stop_on(async move { stop.requested().await });
        for (field, value) in &filter.conditions {
            run = run.field_equals(field, value);
        }
        run = filter.filter.iter().cloned().fold(run, $kind::filter_jq);
        run = filter.optional.iter().fold(run, $kind::optional);
        run = delivery.source.iter().fold(run, $kind::source);
        run = delivery.key_field.iter().fold(run, $kind::key_field);
        run = delivery.order_by.iter().fold(run, $kind::order_by);
        run = delivery.rate.into_iter().fold(run, $kind::rate);
        run = delivery.limit.into_iter().fold(run, $kind::limit);
        if $args.sink.exec.is_some() {
            // Killing a user's program halfway is worse than waiting for its timeout.
            run = run.stop_grace(std::time::Duration::MAX);
        }
        run
    }};
}
pub(crate) use configure;

/// A gap as `--summary` lists it.
pub(crate) fn gap_json(gap: &Gap, stream: Option<&[u8]>) -> Value {
    let mut object = stream.map_or(json!({}), |key| json!({ "stream": crate::json::bytes(key) }));
    object["after"] = gap.after().to_string().into();
    object["before"] = gap.before().to_string().into();
    object["certainty"] = if gap.is_certain() { "certain" } else { "possible" }.into();
    object
}
