//! A request to start no new work.

use tokio::sync::watch;

/// Tells running work to finish what is in flight and to start nothing more. Clones share it.
#[derive(Clone, Debug, Default)]
pub struct Stop(watch::Sender<bool>);

impl Stop {
    pub fn request(&self) {
        self.0.send_replace(true);
    }

    pub fn is_requested(&self) -> bool {
        *self.0.borrow()
    }

    /// Returns once a stop has been requested.
    pub async fn requested(&self) {
        _ = self.0.subscribe().wait_for(|&stop| stop).await;
    }
}
