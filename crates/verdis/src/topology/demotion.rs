//! Moves a stream's reader off a demoted master. A reader never gets READONLY, so it has to ask.

use super::{Node, Topology};
use crate::connection::{Connection, Purpose, Request, Traffic, info_field, lock};
use crate::resp::Reply;
use crate::verdict::{Cause, Error};

impl Topology {
    /// Reconnects the readers of a fixed address, if it was a master and their server is now a replica.
    ///
    /// # Errors
    /// If the address leads to a former master that does not replicate, and so has no new entries.
    pub(crate) async fn leave_demoted_source(&self) -> Result<(), Error> {
        let Some(routes) = self.known_routes().filter(|routes| !routes.fails_over()) else {
            return Ok(());
        };
        let node = routes.owner(0);
        let is_replica = lock(&node.role).is_replica;
        if !node.was_master() || !(is_replica || self.reads_from_replica(node).await?) {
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
        let mut readers = node.connections.all();
        readers.retain(|open| {
            matches!(open.purpose.traffic, Traffic::Pages { .. }) && open.is_usable()
        });
        for connection in readers {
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
