use std::time::{Duration, Instant};

use testkit::Server;
use verdis::drill::Drill;
use verdis::{Client, ClientBuilder, Report, Retry, Verdict};

/// A server, a fault proxy before it, and a client behind that.
pub(crate) struct Rig {
    pub(crate) server: Server,
    pub(crate) drill: Drill,
    pub(crate) client: Client,
    /// Goes around the proxy.
    pub(crate) direct: Client,
}

impl Rig {
    pub(crate) async fn start() -> Self {
        Self::with(|builder| builder).await
    }

    pub(crate) async fn with(settings: impl FnOnce(ClientBuilder) -> ClientBuilder) -> Self {
        Self::on(Server::start(), settings).await
    }

    pub(crate) async fn on(
        server: Server,
        settings: impl FnOnce(ClientBuilder) -> ClientBuilder,
    ) -> Self {
        let direct = Client::connect(server.url()).await.unwrap();
        let drill = Drill::start(&direct).await.unwrap();
        let client = settings(Client::builder(drill.url())).connect().await.unwrap();
        Self { server, drill, client, direct }
    }

    /// Asserts how often faults have fired, and waits until the server has run what they let through.
    pub(crate) async fn settle(&self, fired: u64) {
        assert_eq!(self.drill.fired(), fired);
        self.drill.settle().await;
    }
}

pub(crate) const NO_RETRY: Retry = Retry::new().attempts(1);

/// A letter per operation: Confirmed, unMet, Failed, Unknown, Not run.
pub(crate) fn letters(report: &Report) -> String {
    let letter = |verdict| match verdict {
        Verdict::Confirmed => 'C',
        Verdict::Unmet => 'M',
        Verdict::Failed => 'F',
        Verdict::Unknown => 'U',
        Verdict::NotRun => 'N',
    };
    report.iter().map(|op| letter(op.verdict())).collect()
}

pub(crate) fn code(report: &Report, index: usize) -> &str {
    report.get(index).unwrap().failure().unwrap().code()
}

pub(crate) async fn until(what: &str, mut condition: impl FnMut() -> bool) {
    let started = Instant::now();
    while !condition() {
        assert!(started.elapsed() < Duration::from_secs(60), "gave up waiting until {what}");
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
}

/// Makes the user `app` with these rules, and returns settings that log in as it.
pub(crate) fn as_user(
    server: &Server,
    rules: &str,
) -> impl Fn(ClientBuilder) -> ClientBuilder + use<> {
    server.run(&format!("ACL SETUSER app reset on >secret ~* {rules}"));
    |builder| builder.username("app").password("secret")
}

pub(crate) fn once(id: &str, line: &str) -> verdis::Batch {
    let mut batch = verdis::Batch::new();
    batch.push(testkit::cmd(line)).once(id);
    batch
}
