//! The checks of a file that need the server.

use verdis::doctor::{Check, Feature, Finding, Status};
use verdis::internal::{ask_masters, operation_keys};
use verdis::redis::cluster_routing::Slot;
use verdis::{Batch, Cause};

use crate::file::{Chunk, Pick, Reached, Run};
use crate::input::BadLines;
use crate::time::briefly;
use crate::{ErrorKind, Result};

impl Run {
    /// Connects, and makes the checks that need the server. A server that cannot be reached is no
    /// refusal: the run then reports its lines as not run.
    pub async fn connect(&self) -> Result<Reached> {
        match self.check_with_server().await {
            Err(error) if error.kind != ErrorKind::Stopped => Err(error),
            reached => Ok(reached),
        }
    }

    /// Finds the lines that this server would refuse however often they were sent. The inner error says
    /// why it could not be asked.
    pub async fn check_feasible(&self) -> Result<Result<BadLines>> {
        let is_cluster = match self.client.is_cluster().await {
            Ok(is_cluster) => is_cluster,
            Err(error) => return Ok(Err(error.into())),
        };
        let answers = ask_masters(&self.client, &[&["CONFIG", "GET", "proto-max-bulk-len"]]).await;
        let limit = answers.iter().filter_map(|texts| texts.last()?.parse::<usize>().ok()).max();
        let mut chunker = self.chunker()?;
        let mut database = None;
        let mut bad = BadLines::default();
        while let Some(chunk) = chunker.read()? {
            if let Some(new) = chunk.database.filter(|new| database.replace(*new) != Some(*new))
                && let Err(error) = self.client.check_database(new).await
                && error.cause() == Cause::Denied
            {
                bad.add(chunk.lines[0].number, error);
            }
            if !chunk.is_select() {
                self.check_units(&chunk, is_cluster, limit, &mut bad).await?;
            }
        }
        if bad.count > 0 {
            return Ok(Ok(bad));
        }
        Ok(self.connect().await?.map(|_| bad))
    }

    /// The doctor's findings that fail for this kind of run. There are none if the server cannot be asked.
    pub async fn failing_guarantees(&self) -> Vec<Finding> {
        let concerns_run = |finding: &Finding| match finding.check() {
            Check::Scripts => self.options.uses_scripts(),
            _ if self.options.once => finding.affects().contains(&Feature::Ids),
            _ => finding.affects().contains(&Feature::Batches),
        };
        let asked = briefly(self.client.doctor()).await;
        let mut findings = asked.ok().and_then(Result::ok).unwrap_or_default();
        findings.retain(|finding| finding.status() == Status::Fails && concerns_run(finding));
        findings
    }

    /// Whether the run cannot do without what such a finding is about. The others may pass, as a full
    /// memory does, or concern rights that only some runs use.
    pub fn depends_on(&self, finding: &Finding) -> bool {
        finding.check() == Check::Scripts
            || (finding.check() == Check::Eviction && self.options.uses_receipts())
    }

    async fn check_units(
        &self,
        chunk: &Chunk,
        is_cluster: bool,
        limit: Option<usize>,
        bad: &mut BadLines,
    ) -> Result<()> {
        let keys =
            if is_cluster { operation_keys(&self.client, &chunk.batch).await? } else { Vec::new() };
        let is_refused = (is_cluster || self.options.is_audited)
            && self.client.check(&chunk.batch).await.is_err();
        for lines in chunk.units() {
            let line = chunk.lines[lines.start].number;
            let operations = chunk.operations(&lines);
            let mut arguments =
                operations.clone().filter_map(|index| chunk.batch.arguments(index)).flatten();
            let mut slots = keys.get(operations).into_iter().flatten().flatten().map(Slot::for_key);
            if let Some(limit) = limit.filter(|limit| arguments.any(|bytes| bytes.len() > *limit)) {
                let text = "an argument is longer than the server's proto-max-bulk-len";
                bad.add(line, format_args!("{text}, {limit} bytes"));
            } else if slots.next().is_some_and(|first| slots.any(|slot| slot != first)) {
                bad.add(line, "its keys are in different slots, so no node of the Cluster can take it; split it, or give the keys one hash tag");
            } else if is_refused {
                let (unit, _) = chunk.pick(&self.source, [(lines, Pick::AsItIs)])?;
                if let Err(error) = self.client.check(&unit.batch).await
                    && let Some(line) = unit.line_at_fault(&error)
                {
                    bad.add(line, format_args!("{error}; remove or change the line"));
                }
            }
        }
        Ok(())
    }

    async fn check_with_server(&self) -> Reached {
        let refuse =
            |line, error| self.source.refuse(line, format!("{error}; remove or change the line"));
        let is_cluster = self.client.is_cluster().await?;
        if let Some(durability) = self.options.durability {
            self.client.check(Batch::new().durability(durability)).await?;
        }
        // If such a SELECT failed, the rest of its block would run in the wrong database.
        for (&database, &line) in &self.file.inner_databases {
            match self.client.check_database(database).await {
                Err(error) if error.cause() == Cause::Denied => return Err(refuse(line, error)),
                checked => checked?,
            }
        }
        if is_cluster || self.options.is_audited {
            let mut chunker = self.chunker()?;
            while let Some(chunk) = chunker.read()? {
                if let Err(error) = self.client.check(&chunk.batch).await {
                    let Some(line) = chunk.line_at_fault(&error) else { return Err(error.into()) };
                    return Err(refuse(line, error));
                }
            }
        }
        Ok(is_cluster)
    }
}
