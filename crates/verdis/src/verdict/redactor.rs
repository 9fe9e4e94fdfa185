//! Names a command and its key in a form that is safe to log.

use std::fmt;
use std::sync::Arc;

use super::table::script_keys;
use super::{CommandTable, command_name};
use crate::resp::Arguments;

/// Names commands and keys for your own logs without showing keys or values, so that they match Verdis's
/// records. Get one from [`Client::redactor`].
///
/// [`Client::redactor`]: crate::Client::redactor
#[derive(Clone)]
pub struct Redactor {
    salt: [u8; 32],
    table: Option<Arc<CommandTable>>,
}

impl Redactor {
    pub(crate) fn new(salt: &[u8]) -> Self {
        Self { salt: blake3::derive_key("verdis key id 1", salt), table: None }
    }

    pub(crate) fn with_table(&self, table: Option<Arc<CommandTable>>) -> Self {
        Self { salt: self.salt, table }
    }

    /// The command's name in upper case, or `?` if it does not look like a name.
    #[must_use]
    pub fn command(&self, arguments: &Arguments<'_>) -> String {
        command_name(arguments.get(0).unwrap_or_default())
    }

    /// The command's first key, by the server's command table. Where that could not be loaded,
    /// the first argument stands in.
    #[must_use]
    pub fn key<'a>(&self, arguments: &Arguments<'a>) -> Option<&'a [u8]> {
        match &self.table {
            Some(table) => table.first_key(arguments).ok().flatten(),
            None => script_keys(arguments).map_or_else(|| arguments.get(1), |mut keys| keys.next()),
        }
    }

    /// Sixteen hexadecimal digits that are the same for the same key and salt.
    #[must_use]
    pub fn key_id(&self, key: &[u8]) -> String {
        self.digest([key])
    }

    pub(crate) fn digest<'a>(&self, parts: impl IntoIterator<Item = &'a [u8]>) -> String {
        let mut hasher = blake3::Hasher::new_keyed(&self.salt);
        for part in parts {
            hasher.update(part);
        }
        hasher.finalize().to_hex()[..16].to_owned()
    }
}

impl fmt::Debug for Redactor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Redactor").finish_non_exhaustive()
    }
}
