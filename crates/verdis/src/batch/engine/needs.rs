//! What the engine has to await before it can send more.

use std::sync::Arc;

use tokio::time::Instant;

use super::lane::Lane;
use super::{Engine, Phase};
use crate::batch::check_on;
use crate::batch::record::is_recording;
use crate::topology::{KeyMap, Routes};
use crate::verdict::Error;

#[derive(Clone, Copy, Debug)]
pub(super) enum Need {
    /// Routes or key positions for the current work.
    Preparation,
    Connection(usize),
    /// Whether this lane's connection may use MULTI.
    Probe(usize),
    /// The clock and eviction count of this lane's server.
    Mark(usize),
    Time(Instant),
    NextRound(Instant),
}

impl Engine {
    pub(super) async fn meet(&mut self, need: Need) {
        let (lane, result) = match need {
            Need::Preparation => return self.prepare().await,
            Need::Time(moment) => return tokio::time::sleep_until(moment).await,
            Need::NextRound(moment) => return self.start_round(moment).await,
            Need::Connection(lane) => (lane, self.lanes[lane].connect(self.style).await),
            Need::Probe(lane) | Need::Mark(lane) => {
                let Some(connection) = self.lanes[lane].connection() else { return };
                let is_probe = matches!(need, Need::Probe(_));
                (
                    lane,
                    if is_probe {
                        connection.probe_multi().await.map(drop)
                    } else {
                        connection.mark().await.map(drop)
                    },
                )
            }
        };
        self.lanes[lane].failure = result.err();
    }

    async fn prepare(&mut self) {
        let index = self.index_of(self.current);
        match self.look_ahead(index).await {
            Ok((routes, keys)) => {
                let work = &mut self.works[index];
                (self.routes, work.keys, work.is_prepared) = (Some(routes), keys, true);
            }
            Err(error) => self.refuse(index, &error),
        }
    }

    async fn look_ahead(&self, index: usize) -> Result<(Arc<Routes>, Option<KeyMap>), Error> {
        let (topology, work) = (&self.context.topology, &self.works[index]);
        let routes = match &self.routes {
            Some(routes) => routes.clone(),
            None => topology.routes().await?,
        };
        work.batch.durability.map_or(Ok(()), |durability| durability.check(&routes))?;
        if work.needs_keys(&routes) {
            let keys =
                topology.key_map(work.batch.len(), |index| work.batch.command(index)).await?;
            check_on(&work.batch, &keys, routes.is_cluster(), work.actor.is_some())?;
            return Ok((routes, Some(keys)));
        }
        if is_recording() && topology.is_table_worth_asking_for() {
            // Records can do without the table, but a silent server must not cost a second timeout.
            topology.table().await.map(drop).or_else(|error| {
                if error.cause() == crate::Cause::Timeout { Err(error) } else { Ok(()) }
            })?;
        }
        Ok((routes, None))
    }

    async fn start_round(&mut self, moment: Instant) {
        if moment > Instant::now() {
            tokio::time::sleep_until(moment).await;
        }
        if let Ok(routes) = self.context.topology.routes().await {
            self.routes = Some(routes);
        }
        self.retain_lanes(Lane::is_sound);
        self.phase = Phase::Retrying;
    }
}
