//! Counts the errors that clients get, by their code.

use verdis::internal::{Number, error_line, replies_in, server_error_codes};

/// The codes are fixed, since a script can start an error with any bytes. The last is for all others.
#[derive(Debug)]
pub struct ErrorCounts(Vec<(&'static str, Number)>);

impl Default for ErrorCounts {
    fn default() -> Self {
        let codes = server_error_codes().chain(["UNKNOWN", "NOTRUN", "other"]);
        Self(codes.map(|code| (code, Number::default())).collect())
    }
}

impl ErrorCounts {
    pub fn by_code(&self) -> impl Iterator<Item = (&'static str, u64)> {
        self.0.iter().map(|(code, number)| (*code, number.get()))
    }

    /// `replies` must be whole frames.
    pub(crate) fn count(&self, replies: &[u8]) {
        // Most replies have no error, and a search is cheaper than parsing them.
        if memchr::memchr2(b'-', b'!', replies).is_none() {
            return;
        }
        for line in replies_in(replies).filter_map(error_line) {
            let word = line.split(|&byte| byte == b' ').next();
            let row = self.0.iter().find(|(code, _)| Some(code.as_bytes()) == word);
            if let Some((_, number)) = row.or(self.0.last()) {
                number.add(1);
            }
        }
    }
}
