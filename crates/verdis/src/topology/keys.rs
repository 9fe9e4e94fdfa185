//! The keys of a list of commands, from the command table and, where it cannot tell, the server.

use std::collections::HashMap;
use std::sync::Arc;

use futures_util::FutureExt;

use super::Topology;
use crate::connection::Request;
use crate::resp::{Arguments, encode_header, encode_string};
use crate::verdict::{CommandTable, Error, Keys, Written};

#[derive(Clone, Debug)]
pub(crate) struct KeyMap {
    pub(crate) table: Arc<CommandTable>,
    /// By the command's index in the list.
    movable: HashMap<usize, Vec<Vec<u8>>>,
}

impl KeyMap {
    /// A map that knows only the keys that the table can tell.
    pub(crate) fn new(table: Arc<CommandTable>) -> Self {
        Self { table, movable: HashMap::new() }
    }

    pub(crate) fn keys<'a>(&'a self, index: usize, arguments: &Arguments<'a>) -> Vec<&'a [u8]> {
        match self.table.keys(arguments) {
            Keys::Known(keys) => keys,
            Keys::Movable => {
                self.movable.get(&index).into_iter().flatten().map(Vec::as_slice).collect()
            }
        }
    }

    pub(crate) fn first_key<'a>(
        &'a self,
        index: usize,
        arguments: &Arguments<'a>,
    ) -> Option<&'a [u8]> {
        let asked = |()| Some(self.movable.get(&index)?.first()?.as_slice());
        self.table.first_key(arguments).unwrap_or_else(asked)
    }

    /// The keys that the command can change. Before Redis 7, this includes those it only reads.
    pub(crate) fn written_keys<'a>(
        &'a self,
        index: usize,
        arguments: &Arguments<'a>,
    ) -> Vec<&'a [u8]> {
        if !self.table.writes(arguments) {
            return Vec::new();
        }
        let mut keys = self.keys(index, arguments);
        match self.table.written(arguments) {
            Written::First => keys.truncate(1),
            Written::AllButFirst if !keys.is_empty() => _ = keys.remove(0),
            _ => {}
        }
        keys.sort_unstable();
        keys.dedup();
        keys
    }
}

impl Topology {
    /// `command(i)` gives the arguments of each of the `count` commands.
    pub(crate) async fn key_map<'a>(
        &self,
        count: usize,
        command: impl Fn(usize) -> Arguments<'a>,
    ) -> Result<KeyMap, Error> {
        let table = self.table().await?;
        let mut request = Request::default();
        let mut asked = Vec::new();
        for index in 0..count {
            let arguments = command(index);
            if table.has_movable_keys(&arguments) {
                encode_header(&mut request.wire, b'*', arguments.len() + 2);
                encode_string(&mut request.wire, b"COMMAND");
                encode_string(&mut request.wire, b"GETKEYS");
                request.push_encoded(arguments.encoded(), 1);
                asked.push(index);
            }
        }
        let mut movable = HashMap::new();
        if !asked.is_empty() {
            let delivery = self.ask_any(&request).boxed().await?;
            for (index, reply) in asked.into_iter().zip(delivery.replies()) {
                // A plain ERR means bad arguments, which the command will hear for itself.
                if let Some(line) = reply.as_error().filter(|line| !line.starts_with(b"ERR")) {
                    return Err(Error::refused("COMMAND GETKEYS", line));
                }
                let keys = reply.elements().filter_map(|key| Some(key.as_bytes()?.to_vec()));
                movable.insert(index, keys.collect());
            }
        }
        Ok(KeyMap { table, movable })
    }
}
