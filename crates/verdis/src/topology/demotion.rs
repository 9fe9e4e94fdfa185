//! Leaves a demoted master for a reader, whom no READONLY would tell.

use super::{Node, Topology};
use crate::connection::{Connection, Purpose, Request, info_field};
use crate::resp::Reply;
use crate::verdict::{Cause, Error};

impl Topology {
    /// Has pages come from a new connection, if a fixed address was a master and theirs is none now.
    ///
    /// # Errors
    /// If the address leads to a former master that does not replicate, and so has no new entries.
    pub(crate) async fn leave_demoted_source(&self) -> Result<(), Error> {
        let Some(routes) = self.known_routes().filter(|routes| !routes.fails_over()) else {
            return Ok(());
        };
        let node = routes.owner(0);
        if !node.was_master() || !(node.is_replica() || self.reads_from_replica(node).await?) {
            return Ok(());
        }
        node.retire_connections();
        let purpose = Purpose::pages(self.default_database(), usize::MAX);
        let connection = node.shared_for(purpose).await?;
        if connection.greeting.is_replica && is_link_down(&connection).await? {
            return Err(Error::new(
                Cause::Unreachable,
                format_args!("{node} is no longer a master, and has no link to the new one"),
            ));
        }
        Ok(())
    }

    async fn reads_from_replica(&self, node: &Node) -> Result<bool, Error> {
        // Unlike ROLE and INFO, HELLO needs no right.
        let hello = Request::of(["HELLO", if self.settings.resp3 { "3" } else { "2" }]);
        for connection in node.open_for_pages() {
            let delivery = match connection.ask(hello.clone()).await {
                Ok(delivery) => delivery,
                Err(error) if error.cause() == Cause::Timeout => return Err(error),
                // A connection that was cut is replaced in any case.
                Err(_) => continue,
            };
            let role = delivery.replies().next().and_then(|reply| reply.field("role")?.as_str());
            if matches!(role, Some("replica" | "slave")) {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

/// False if the server will not tell.
async fn is_link_down(connection: &Connection) -> Result<bool, Error> {
    let delivery = connection.ask(Request::of(["INFO", "replication"])).await?;
    let info = delivery.replies().next().and_then(Reply::as_str).unwrap_or_default();
    Ok(info_field(info, "master_link_status") == Some("down"))
}
