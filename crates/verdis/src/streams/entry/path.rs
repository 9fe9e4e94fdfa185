//! Finds what a name stands for in an entry: a field, or a value inside a field's JSON. No I/O.

use std::borrow::Cow;
use std::fmt;

use serde::de::{self, DeserializeSeed, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

use super::{Entry, SinkError};

/// The name of the entry's time. Of the names that are not fields, it is the only number.
pub(crate) const MILLIS: &str = "_ms";

impl Entry {
    /// The field of this name or, if there is none, the value at this path in a field's JSON:
    /// `payload.items.0.sku` is `sku` in the first of the `items` in the field `payload`.
    ///
    /// A JSON string comes without its quotes and escapes. A number, object or array comes as it was
    /// written. `null` counts as missing.
    ///
    /// ```
    /// use verdis::replay::{Entry, SinkError};
    ///
    /// fn is_refund(entry: &Entry) -> Result<bool, SinkError> {
    ///     Ok(entry.lookup("payload.type")?.is_some_and(|kind| *kind == *b"refund"))
    /// }
    /// ```
    ///
    /// # Errors
    /// If the path leads into a field that is not valid JSON.
    pub fn lookup(&self, name: impl AsRef<[u8]>) -> Result<Option<Cow<'_, [u8]>>, SinkError> {
        let name = name.as_ref();
        let mut best: Option<(&[u8], &[u8])> = None;
        for (field, value) in self.pairs() {
            if leads(field, name) && best.is_none_or(|(longest, _)| field.len() >= longest.len()) {
                best = Some((field, value));
            }
        }
        let Some((field, value)) = best else { return Ok(None) };
        if field.len() == name.len() {
            return Ok(Some(value.into()));
        }
        let found = follow(json_text(field, value)?, after_step(name, field.len()));
        Ok(found.map_err(|error| not_json(field, error))?.map(|text| match text {
            Cow::Borrowed(text) => text.as_bytes().into(),
            Cow::Owned(text) => text.into_bytes().into(),
        }))
    }

    /// As [`lookup`](Self::lookup), with the names that templates and SQL have for the entry itself.
    pub(crate) fn parameter(&self, name: &str) -> Result<Option<Cow<'_, [u8]>>, SinkError> {
        let own = match name {
            "_id" => self.id().to_string(),
            MILLIS => self.id().millis().to_string(),
            "_key" => self.idempotency_key(),
            "_json" => self.to_json(),
            "_stream" => return Ok(Some(self.get(name).unwrap_or(self.stream()).into())),
            _ => return self.lookup(name),
        };
        Ok(Some(own.into_bytes().into()))
    }

    /// As [`parameter`](Self::parameter), for a name that the entry must have.
    pub(crate) fn required(&self, name: &str) -> Result<Cow<'_, [u8]>, SinkError> {
        let missing =
            || SinkError::new(format_args!("it has no value for {}", name.escape_debug()));
        self.parameter(name)?.ok_or_else(missing)
    }
}

/// Whether `path` is `key`, or goes on from it. So a key may hold dots itself.
#[inline]
fn leads(key: &[u8], path: &[u8]) -> bool {
    matches!(path.get(key.len()), None | Some(b'.' | b'[')) && path.starts_with(key)
}

fn after_step(path: &[u8], len: usize) -> &[u8] {
    path[len..].strip_prefix(b".").unwrap_or(&path[len..])
}

pub(crate) fn json_text<'a>(field: &[u8], value: &'a [u8]) -> Result<&'a str, SinkError> {
    let text = str::from_utf8(value).map_err(|_| not_json(field, "it is not UTF-8"))?;
    Ok(text.strip_prefix('\u{feff}').unwrap_or(text))
}

pub(crate) fn not_json(field: &[u8], why: impl fmt::Display) -> SinkError {
    SinkError::new(format_args!("its field {} is not valid JSON: {why}", field.escape_ascii()))
}

/// The value at `path` in `json`, as [`Entry::lookup`] gives it.
///
/// # Errors
/// If any part of `json` is not valid.
pub fn follow<'a>(mut json: &'a str, mut path: &[u8]) -> serde_json::Result<Option<Cow<'a, str>>> {
    loop {
        let step = PathStep {
            key: |key: &[u8]| leads(key, path).then_some(key.len()),
            place: || place(path),
        };
        let Some((len, value)) = step.take(json)? else { return Ok(None) };
        if len == path.len() {
            return plain(value);
        }
        json = value;
        path = after_step(path, len);
    }
}

/// The value of exactly this key, as JSON. `None` also if `json` is no object.
#[cfg(feature = "jq")]
pub(crate) fn member<'a>(json: &'a str, name: &[u8]) -> serde_json::Result<Option<&'a str>> {
    let step = PathStep { key: |key: &[u8]| (key == name).then_some(0), place: || None };
    Ok(step.take(json)?.map(|(_, value)| value))
}

/// The place in an array that `path` starts with, as `0` or `[0]`, and the length of that text.
fn place(path: &[u8]) -> Option<(usize, usize)> {
    let len = (1..path.len()).find(|&at| matches!(path[at], b'.' | b'[')).unwrap_or(path.len());
    let text = str::from_utf8(&path[..len]).ok()?;
    let digits = text.strip_prefix('[').and_then(|text| text.strip_suffix(']')).unwrap_or(text);
    Some((digits.parse().ok()?, len))
}

fn plain(json: &str) -> serde_json::Result<Option<Cow<'_, str>>> {
    Ok(match json.strip_prefix('"').and_then(|text| text.strip_suffix('"')) {
        Some(text) if text.contains('\\') => Some(serde_json::from_str::<String>(json)?.into()),
        Some(text) => Some(text.into()),
        None => (json != "null").then_some(json.into()),
    })
}

/// One step into an object or array. The rest is checked and skipped without recursion, so any
/// nesting is safe.
struct PathStep<K, P> {
    /// How much of the path a key covers. The longest counts, and of equals the last.
    key: K,
    place: P,
}

/// How much of the path the step covers, and the JSON that it leads to.
type Found<'a> = Option<(usize, &'a str)>;

impl<K: Fn(&[u8]) -> Option<usize>, P: Fn() -> Option<(usize, usize)>> PathStep<K, P> {
    fn take(self, json: &str) -> serde_json::Result<Found<'_>> {
        if !json.trim_ascii_start().starts_with(['{', '[']) {
            return serde_json::from_str(json).map(|IgnoredAny| None);
        }
        let mut reader = serde_json::Deserializer::from_str(json);
        let found = de::Deserializer::deserialize_any(&mut reader, self)?;
        reader.end().map(|()| found)
    }
}

impl<'de, K, P> Visitor<'de> for PathStep<K, P>
where
    K: Fn(&[u8]) -> Option<usize>,
    P: Fn() -> Option<(usize, usize)>,
{
    type Value = Found<'de>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object or array")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut object: A) -> Result<Self::Value, A::Error> {
        let mut found: Found<'de> = None;
        while let Some(covered) = object.next_key_seed(Key(&self.key))? {
            match covered.filter(|&len| found.is_none_or(|(longest, _)| len >= longest)) {
                Some(len) => found = Some((len, object.next_value::<&RawValue>()?.get())),
                None => _ = object.next_value::<IgnoredAny>()?,
            }
        }
        Ok(found)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut array: A) -> Result<Self::Value, A::Error> {
        let (wanted, mut found, mut place) = ((self.place)(), None, 0);
        while let Some(element) = array.next_element::<&RawValue>()? {
            if let Some((_, len)) = wanted.filter(|wanted| wanted.0 == place) {
                found = Some((len, element.get()));
            }
            place += 1;
        }
        Ok(found)
    }
}

/// Judges a key without copying it.
struct Key<'a, K>(&'a K);

impl<'de, K: Fn(&[u8]) -> Option<usize>> DeserializeSeed<'de> for Key<'_, K> {
    type Value = Option<usize>;

    fn deserialize<D: de::Deserializer<'de>>(self, from: D) -> Result<Self::Value, D::Error> {
        from.deserialize_str(self)
    }
}

impl<K: Fn(&[u8]) -> Option<usize>> Visitor<'_> for Key<'_, K> {
    type Value = Option<usize>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a key")
    }

    fn visit_str<E>(self, key: &str) -> Result<Self::Value, E> {
        Ok((self.0)(key.as_bytes()))
    }
}

#[cfg(test)]
mod tests {
    use super::follow;

    #[test]
    fn a_value_comes_as_it_was_written() {
        let json = r#" {"n": 1.50, "big": 12345678901234567890123, "huge": 1e999, "none": null,
            "s": "a\"\u00e9\n", "o": {"a": [1, {"b": true}] }, "o.x": 1, "twice": 1, "tw\u0069ce": 2} "#;
        for (path, value) in [
            ("n", Some("1.50")),
            ("big", Some("12345678901234567890123")),
            ("huge", Some("1e999")),
            ("s", Some("a\"é\n")),
            ("o", Some(r#"{"a": [1, {"b": true}] }"#)),
            ("o.a.1.b", Some("true")),
            ("o.a[1].b", Some("true")),
            ("o.x", Some("1")),
            ("twice", Some("2")),
            ("none", None),
            ("o.a.2", None),
            ("huge.x", None),
            ("o.", None),
        ] {
            assert_eq!(follow(json, path.as_bytes()).unwrap().as_deref(), value, "{path}");
        }
    }

    #[test]
    fn bad_json_is_an_error_wherever_it_lies_and_nesting_is_none() {
        for json in [r#"{"a":1,"b":"#, r#"{"a":1} secret"#, "secret", "", r#"{"a":1,secret}"#] {
            assert!(!follow(json, b"a").unwrap_err().to_string().contains("secret"));
        }
        let deep = format!(r#"{{"b":{}{},"a":1}}"#, "[".repeat(100_000), "]".repeat(100_000));
        assert_eq!(follow(&deep, b"a").unwrap().as_deref(), Some("1"));
    }
}
