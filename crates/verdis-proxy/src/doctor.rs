//! Warns of the doctor's findings that concern sessions.

use std::time::Duration;

use verdis::Receipts;
use verdis::doctor::{Check, Feature, Status};
use verdis::internal::{Upstream, is_transient};

const PAUSE: Duration = Duration::from_secs(2);

/// Waits for a server that is down. It says nothing if the server wants a login and the proxy has none.
pub(crate) async fn warn(upstream: Upstream, receipts: Receipts) {
    let findings = loop {
        match upstream.doctor(&receipts).await {
            Err(error) if is_transient(&error) => tokio::time::sleep(PAUSE).await,
            result => break result.unwrap_or_default(),
        }
    };
    for finding in findings {
        if finding.status() == Status::Fails && finding.affects().contains(&Feature::Sessions) {
            let is_about_rights = matches!(finding.check(), Check::Scripts | Check::Acl);
            let whose = if is_about_rights { " (tried with the proxy's own login)" } else { "" };
            tracing::warn!(server = %upstream, "{finding}{whose}");
        }
    }
}
