//! Small texts without a lifetime, in which `verdis-jobs` records the files that it has applied.

use crate::Client;
use crate::connection::Request;
use crate::resp::Reply;
use crate::topology::{slot_of, stored_key};
use crate::verdict::Error;

/// Replaces the text if it is still ARGV[1]. After any write, even a full server takes the next, and a
/// job may be there to free memory. A request that is sent twice writes twice, so that a WAIT covers it.
const REPLACE: &str = "\
local held = redis.pcall('HGET', KEYS[1], 'record')
if type(held) == 'table' then return held end
if held ~= ARGV[2] and (held or '') ~= ARGV[1] then return 0 end
redis.pcall('HDEL', KEYS[1], '')
local stored = redis.pcall('HSET', KEYS[1], 'record', ARGV[2])
return type(stored) == 'table' and stored or 1";

/// Sets a field, also on a full server, as above.
const SET_FIELD: &str = "\
redis.pcall('HDEL', KEYS[1], '')
return redis.pcall('HSET', KEYS[1], ARGV[1], ARGV[2])";

/// One copy of a record, or a hash of many texts.
pub struct RecordKey<'a> {
    client: &'a Client,
    database: i64,
    key: Vec<u8>,
}

impl<'a> RecordKey<'a> {
    /// Without a `slot`, the key has the same name on a Cluster as on one server.
    #[must_use]
    pub fn new(client: &'a Client, name: &str, database: i64, slot: Option<u16>) -> Self {
        let prefix = format!("{}applied:", client.context.receipts.prefix);
        Self { client, database, key: stored_key(&prefix, slot, name.as_bytes()) }
    }

    /// A slot of each master of a Cluster. Empty for one server.
    pub async fn slot_per_master(client: &Client) -> Result<Vec<u16>, Error> {
        let routes = client.context.topology.routes().await?;
        let masters = routes.masters().iter().filter(|_| !routes.has_one_address());
        Ok(masters.filter_map(|node| routes.slots_of(node).next()).collect())
    }

    /// Its text, if it exists.
    pub async fn read(&self) -> Result<Option<String>, Error> {
        let words = [b"HGET".as_slice(), &self.key, b"record"];
        self.ask("HGET of the record", Request::of(words), |reply| {
            reply.as_bytes().map(|text| String::from_utf8_lossy(text).into_owned())
        })
        .await
    }

    /// False if it no longer holds what was `read`. Unless it `uses_script`, it notices another writer
    /// only if the key was missing.
    pub async fn replace(
        &self,
        read: Option<&str>,
        text: &str,
        uses_script: bool,
    ) -> Result<bool, Error> {
        let held = read.unwrap_or_default().as_bytes();
        let text = text.as_bytes();
        let words: &[&[u8]] = match (uses_script, read) {
            (true, _) => &[b"EVAL", REPLACE.as_bytes(), b"1", &self.key, held, text],
            (false, Some(_)) => &[b"HSET", &self.key, b"record", text],
            (false, None) => &[b"HSETNX", &self.key, b"record", text],
        };
        let is_set =
            self.ask("the write of the record", Request::of(words.to_vec()), is_one).await?;
        // HSET counts only the fields that are new.
        Ok(is_set || (!uses_script && read.is_some()))
    }

    /// The texts of all fields. The rights that a job needs do not include HGETALL.
    pub async fn read_fields(&self) -> Result<Vec<String>, Error> {
        let words = [b"HKEYS".as_slice(), &self.key];
        let fields = self.ask("HKEYS of the record", Request::of(words), texts).await?;
        if fields.is_empty() {
            return Ok(fields);
        }
        let mut words = vec![b"HMGET".as_slice(), &self.key];
        words.extend(fields.iter().map(String::as_bytes));
        self.ask("HMGET of the record", Request::of(words), texts).await
    }

    /// Without a `text`, it removes the field.
    pub async fn set_field(&self, field: &str, text: Option<&str>) -> Result<(), Error> {
        let field = field.as_bytes();
        let words: &[&[u8]] = match text {
            Some(text) => &[b"EVAL", SET_FIELD.as_bytes(), b"1", &self.key, field, text.as_bytes()],
            None => &[b"HDEL", &self.key, field],
        };
        self.ask("the write of the record", Request::of(words.to_vec()), |_| ()).await
    }

    /// The rights that a job needs include PEXPIRE, but not DEL.
    pub async fn remove(&self) -> Result<bool, Error> {
        let words = [b"PEXPIRE".as_slice(), &self.key, b"0"];
        self.ask("the removal of the record", Request::of(words), is_one).await
    }

    async fn ask<T>(
        &self,
        step: &str,
        request: Request,
        decode: impl FnOnce(Reply<'_>) -> T,
    ) -> Result<T, Error> {
        let topology = &self.client.context.topology;
        let slot = slot_of(&self.key);
        let delivery = topology.ask(slot, self.database, &request, topology.retry()).await?;
        Error::check(step, delivery.replies().next()).map(decode)
    }
}

fn is_one(reply: Reply<'_>) -> bool {
    reply.as_int() == Some(1)
}

fn texts(reply: Reply<'_>) -> Vec<String> {
    let items = reply.elements().filter_map(|item| item.as_bytes());
    items.map(|text| String::from_utf8_lossy(text).into_owned()).collect()
}
