//! The credentials that a new connection logs in with.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use redis::RedisConnectionInfo;

use crate::verdict::{Cause, Error};

/// Gives the current user name and password, or says why it cannot. The wrapper keeps
/// `ClientBuilder` unwind-safe.
pub(crate) type Provider = Arc<AssertUnwindSafe<Box<Provide>>>;
type Provide = dyn Fn() -> BoxFuture<'static, Result<(String, String), String>> + Send + Sync;

#[derive(Clone)]
pub(crate) enum Login {
    /// The arguments of AUTH, or none to stay the default user.
    Fixed(Vec<String>),
    /// From `redis://word@host`. redis-cli takes the word as a password, and redis-rs as a user.
    PasswordOrUser(String),
    Provided(Provider),
}

impl Login {
    /// Combines a URL's credentials with a user that was named apart from the URL.
    pub(crate) fn new(url: &RedisConnectionInfo, user: Option<&str>) -> Self {
        let arguments = match (user, url.username(), url.password()) {
            (None, Some(word), None) => return Self::PasswordOrUser(word.to_owned()),
            (Some(user), word, None) => vec![user, word.filter(|word| *word != user).unwrap_or("")],
            (user, in_url, password) => user.or(in_url).into_iter().chain(password).collect(),
        };
        Self::Fixed(arguments.into_iter().map(str::to_owned).collect())
    }

    /// The arguments of AUTH. `word_is_user` picks the reading of [`Self::PasswordOrUser`].
    pub(super) async fn arguments(&self, word_is_user: bool) -> Result<Vec<String>, Error> {
        match self {
            Self::Fixed(arguments) => Ok(arguments.clone()),
            Self::PasswordOrUser(user) if word_is_user => Ok(vec![user.clone(), String::new()]),
            Self::PasswordOrUser(password) => Ok(vec![password.clone()]),
            Self::Provided(provide) => match (provide.0)().await {
                Ok((user, password)) if user.is_empty() => Ok(vec![password]),
                Ok((user, password)) => Ok(vec![user, password]),
                // A token service that is down may come back, as a server may.
                Err(why) => Err(Error::new(
                    Cause::Unreachable,
                    format_args!("the credentials provider failed: {why}"),
                )),
            },
        }
    }
}
