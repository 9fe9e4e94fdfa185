//! The usual way to ride out a cut: connect again, and send everything again.

use verdis::redis::{self, AsyncConnectionConfig, Pipeline, RedisResult};

use crate::caller::Caller;
use crate::history::{Claim, Source, Word};

async fn send(url: &str, pipeline: &Pipeline) -> RedisResult<Vec<i64>> {
    let config =
        AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
    let client = redis::Client::open(url)?;
    let mut connection = client.get_multiplexed_async_connection_with_config(&config).await?;
    pipeline.query_async(&mut connection).await
}

impl Caller {
    pub(crate) async fn resend_blindly(&mut self) {
        let (place, effects, mut pipeline) =
            (self.place(0), self.progress().take(50), redis::pipe());
        effects.clone().for_each(|effect| _ = pipeline.add_command(place.write(effect)));
        let replies = loop {
            if let Ok(replies) = send(&self.shared.addresses.url(), &pipeline).await {
                break replies;
            }
        };
        self.history.claims.extend(effects.zip(replies).map(|(effect, reply)| Claim {
            reply: Some(reply),
            ..Claim::new(effect, Source::Plain, Word::Confirmed)
        }));
    }
}
