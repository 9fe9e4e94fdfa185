//! Returns the elements that were popped for clients who have gone.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::time::{sleep, timeout};
use verdis::internal::{Conversation, PutBack, Setup, error};
use verdis::{Cause, Error};

use crate::Shared;
use crate::task::drive;

/// The pause between two attempts.
const PAUSE: Duration = Duration::from_millis(200);

/// Goes on until each is back or too old. `setup` is that of their client.
pub(crate) async fn run(shared: Arc<Shared>, setup: Setup, mut jobs: Vec<PutBack>) {
    while let Some(database) = jobs.first().map(PutBack::database) {
        let Ok(mut conversation) = shared.conversation(database) else { return };
        let own = jobs.extract_if(.., |job| job.database() == database).collect();
        conversation.put_back(own, Instant::now());
        let setup =
            Setup { commands: setup.login().into_iter().collect(), database, ..Setup::default() };
        let attempt = timeout(shared.limits.grace(), attempt(&shared, &setup, &mut conversation));
        if !matches!(attempt.await, Ok(Ok(()))) {
            conversation.give_up(&error(Cause::Timeout, "the server is away"), Instant::now());
        }
        shared.counters.writes.record(&shared.upstream, conversation.take_events());
        jobs.extend(conversation.take_put_backs());
        if !jobs.is_empty() {
            sleep(PAUSE).await;
        }
    }
}

async fn attempt(
    shared: &Shared,
    setup: &Setup,
    conversation: &mut Conversation,
) -> Result<(), Error> {
    if conversation.is_idle() {
        return Ok(());
    }
    let link = shared.connect(setup, Some(shared.limits.silence)).await?;
    drive(shared, conversation, link, setup).await
}
