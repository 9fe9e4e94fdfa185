//! Refuses a batch before anything of it is sent.

use std::ops::Range;

use super::Batch;
use crate::receipt::check_id;
use crate::resp::uppercase;
use crate::topology::{KeyMap, Routes, Topology, slot_of};
use crate::verdict::{
    CommandTable, Error, Nature, Rule, command_name, is_read_only, refusal, script_refusal,
};

/// A receipt holds at least a short reply per command, so this bounds its size.
const MAX_COMMANDS_PER_RECEIPT: usize = 100_000;

impl Batch {
    /// Checks what can be checked without a server. [`Client::run`] does this too, and sends nothing
    /// of a batch that fails it.
    ///
    /// # Errors
    /// For a command that breaks reply order or changes connection state, and for a once-operation
    /// that a script cannot run. [`Error::index`] names the operation.
    ///
    /// [`Client::run`]: crate::Client::run
    pub fn check(&self) -> Result<(), Error> {
        if let Some(error) = &self.misuse {
            return Err(error.clone());
        }
        if self.link.as_ref().is_some_and(|link| link.len != self.len()) {
            return Err(Error::invalid("the batch was changed after it joined a sequence"));
        }
        let checked = if self.needs_check { self.len() } else { 0 };
        (0..checked).try_for_each(|index| self.check_one(index).map_err(|error| error.at(index)))
    }

    /// Checks that every command can run under a receipt, as in a [`Sequence`](crate::Sequence).
    ///
    /// # Errors
    /// As [`check`](Self::check), as if every operation had `once`.
    pub fn check_scriptable(&self) -> Result<(), Error> {
        self.check()?;
        (0..self.len()).try_for_each(|index| {
            if self.command(index).get(0).is_some_and(|name| name.eq_ignore_ascii_case(b"EVALSHA"))
            {
                let reason = "another process may not know its source; use EVAL";
                return Err(self.refuse(index, "run in a sequence", reason));
            }
            self.check_scripted(index, "run under a receipt")
        })
    }

    /// Checks one command of a batch that a replay's script runs.
    pub(crate) fn check_in_replay(
        &self,
        index: usize,
        table: Option<&CommandTable>,
    ) -> Result<(), Error> {
        if self.database.is_some() || self.actor.is_some() || self.durability.is_some() {
            return Err(Error::invalid("a sink's batch takes no database, actor or durability"));
        }
        if self.note(index).is_some_and(|note| note.once.is_some()) {
            return Err(Error::invalid(
                "a sink's batch takes no once, since each entry applies once; to skip an event that comes again, use key_field",
            ));
        }
        if self.ops[index].class.nature == Nature::Script {
            let reason = "a script cannot run another script";
            return Err(self.refuse(index, "run in a replay", reason));
        }
        self.check_one(index)?;
        self.check_scripted(index, "run in a replay")?;
        table.map_or(Ok(()), |table| self.check_does_not_block(index, table, "run in a replay"))
    }

    fn check_one(&self, index: usize) -> Result<(), Error> {
        if self.ops[index].class.nature == Nature::Refused {
            let reason = refusal(self.command(index)).unwrap_or_default();
            return Err(self.refuse(index, "be sent", reason));
        }
        let Some(note) = self.note(index) else { return Ok(()) };
        if note.group.is_some() && self.ops[index].class.rule == Rule::Acknowledged {
            let reason = "it does not wait there; put it after the group";
            return Err(self.refuse(index, "be part of a group", reason));
        }
        match &note.once {
            Some(id) => {
                check_id(id).and_then(|()| self.check_scripted(index, "run under a receipt"))
            }
            None if note.supersede => {
                Err(Error::invalid("only a once-operation can supersede another"))
            }
            None => Ok(()),
        }
    }

    pub(crate) fn check_scripted(&self, index: usize, action: &str) -> Result<(), Error> {
        let reason = script_refusal(self.command_in_script(index), self.ops[index].class.nature);
        let too_long = self.unit(index).len() > MAX_COMMANDS_PER_RECEIPT;
        match reason.or(too_long.then_some("its group has more than 100,000 commands")) {
            Some(reason) => Err(self.refuse(index, action, reason)),
            None => Ok(()),
        }
    }

    fn refuse(&self, index: usize, action: &str, reason: &str) -> Error {
        let name = self.command(index).next().map_or_else(|| "a command".to_owned(), command_name);
        Error::invalid(format_args!("{name} cannot {action}: {reason}")).at(index)
    }

    /// Whether the unit that starts at `index` can write, and so belongs in the audit trail.
    pub(crate) fn unit_writes(&self, index: usize, keys: &KeyMap) -> bool {
        self.unit(index).any(|index| self.writes(index, keys))
    }

    pub(super) fn writes(&self, index: usize, keys: &KeyMap) -> bool {
        (self.ops[index].class.nature == Nature::Script
            && !is_read_only(&self.command_in_script(index)))
            || keys.table.writes(&self.command(index))
    }

    /// Refuses a command that the server flags as blocking, since in a script it would return nil at
    /// once. It covers the commands that are newer than Verdis's own list.
    pub(crate) fn check_does_not_block(
        &self,
        index: usize,
        table: &CommandTable,
        action: &str,
    ) -> Result<(), Error> {
        let arguments = self.command(index);
        // These block only with an option, which the list knows.
        let is_listed = |name| matches!(uppercase(name, &mut [0; 48]), b"XREAD" | b"XREADGROUP");
        if table.traits(&arguments).is_some_and(|traits| traits.blocks)
            && !arguments.get(0).is_some_and(is_listed)
        {
            return Err(self.refuse(index, action, "a script cannot block"));
        }
        Ok(())
    }
}

/// The checks that need the server's command table.
pub(crate) fn check_on(
    batch: &Batch,
    keys: &KeyMap,
    is_cluster: bool,
    is_audited: bool,
) -> Result<(), Error> {
    for unit in batch.units() {
        let is_audited = is_audited && batch.unit_writes(unit.start, keys);
        let has_receipt = batch.link.is_some() || batch.once(unit.start).is_some();
        for index in unit.clone() {
            if is_audited {
                batch.check_scripted(index, "be audited")?;
                batch.check_does_not_block(index, &keys.table, "be audited")?;
            } else if has_receipt {
                batch.check_does_not_block(index, &keys.table, "run under a receipt")?;
            }
        }
        if is_cluster
            && let Some(index) = unit.clone().find(|&index| covers_one_node(batch, index, keys))
        {
            let reason = "it has no key, so it would cover one node only; run it on each";
            return Err(batch.refuse(index, "run on a Cluster", reason));
        }
    }
    Ok(())
}

fn covers_one_node(batch: &Batch, index: usize, keys: &KeyMap) -> bool {
    let arguments = batch.command(index);
    // A malformed command is the server's to answer.
    if keys.first_key(index, &arguments).is_some()
        || keys.table.queue_error(&arguments).is_some()
        || keys.table.has_movable_keys(&arguments)
    {
        return false;
    }
    let is_the_same_anywhere = matches!(
        uppercase(arguments.get(0).unwrap_or_default(), &mut [0; 48]),
        b"PING" | b"ECHO" | b"TIME" | b"PUBLISH" | b"COMMAND" | b"LOLWUT"
    );
    !is_the_same_anywhere && batch.ops[index].class.nature != Nature::Script
}

impl Batch {
    /// Finds the keys of its commands, with the server's help where the command table cannot tell.
    pub(crate) async fn key_map(&self, topology: &Topology) -> Result<KeyMap, Error> {
        topology.key_map(self.len(), |index| self.command(index)).await
    }

    pub(crate) fn keys<'a>(&'a self, map: &'a KeyMap) -> Vec<&'a [u8]> {
        (0..self.len()).flat_map(|index| map.keys(index, &self.command(index))).collect()
    }

    /// The slot of the first key in `unit`. Commands without a key go where slot 0 is.
    pub(crate) fn slot(&self, unit: Range<usize>, keys: &KeyMap, routes: &Routes) -> u16 {
        if routes.is_cluster() { self.cluster_slot(unit, keys) } else { 0 }
    }

    pub(crate) fn cluster_slot(&self, mut unit: Range<usize>, keys: &KeyMap) -> u16 {
        unit.find_map(|index| keys.first_key(index, &self.command(index))).map_or(0, slot_of)
    }

    /// Whether the keys of `unit` lie in more than one slot of a Cluster.
    pub(crate) fn spans_slots(&self, unit: Range<usize>, keys: &KeyMap) -> bool {
        let mut slots = unit.flat_map(|index| keys.keys(index, &self.command(index))).map(slot_of);
        slots.next().is_some_and(|first| slots.any(|slot| slot != first))
    }

    /// Refuses a group that no node of a Cluster could ever take.
    pub(crate) fn check_slots(&self, keys: &KeyMap) -> Result<(), Error> {
        let mut groups = self.units().filter(|unit| self.group(unit.start).is_some());
        groups.find(|unit| self.spans_slots(unit.clone(), keys)).map_or(Ok(()), |unit| {
            let reason = "its group has keys in several slots; give them one hash tag, as in {user:7}:balance";
            Err(self.refuse(unit.start, "run on a Cluster", reason).with_code("CROSSSLOT"))
        })
    }
}
