//! Redis values and times as JSON.

use std::time::SystemTime;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use verdis::redis;

/// A string, or `{"base64": ...}` for bytes that are not UTF-8.
pub fn bytes(bytes: &[u8]) -> Value {
    str::from_utf8(bytes)
        .map_or_else(|_| json!({ "base64": BASE64_STANDARD.encode(bytes) }), Value::from)
}

/// RFC 3339 in UTC, with three decimals.
pub fn time(time: SystemTime) -> Option<String> {
    jiff::Timestamp::try_from(time).ok().map(|time| format!("{time:.3}"))
}

pub fn reply(reply: verdis::Reply<'_>) -> Value {
    value(&reply.to_value())
}

/// A map becomes the flat list that RESP2 gives, so that the protocol does not change the report.
fn value(reply: &redis::Value) -> Value {
    use redis::Value as Redis;
    match reply {
        Redis::Int(number) => (*number).into(),
        Redis::BulkString(text) => bytes(text),
        Redis::Okay => "OK".into(),
        Redis::SimpleString(text) | Redis::VerbatimString { text, .. } => text.as_str().into(),
        Redis::Array(items) | Redis::Set(items) => items.iter().map(value).collect(),
        Redis::Map(pairs) => {
            pairs.iter().flat_map(|(key, item)| [value(key), value(item)]).collect()
        }
        Redis::Double(number) => number.to_string().into(),
        Redis::Boolean(flag) => (*flag).into(),
        Redis::BigNumber(number) => number.to_string().into(),
        Redis::ServerError(error) => json!({ "error": error.code(), "message": error.details() }),
        _ => Value::Null,
    }
}
