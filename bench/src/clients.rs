//! The Rust clients, each with its best ordinary settings.

use fred::prelude::{Builder, ClientLike, Config, ReconnectPolicy, TcpConfig};
use redis::aio::MultiplexedConnection;
use redis::io::tcp::TcpSettings;
use redis::{AsyncConnectionConfig, IntoConnectionInfo};
use tokio::runtime::Runtime;

pub struct Clients {
    pub verdis: verdis::Client,
    pub redis_rs: MultiplexedConnection,
    pub fred: fred::prelude::Client,
    runtime: Runtime,
}

/// One thread leaves a core to the server. `THREADS=n` gives all clients Tokio's other scheduler.
pub fn runtime() -> Runtime {
    let mut builder = std::env::var("THREADS").map_or_else(
        |_| tokio::runtime::Builder::new_current_thread(),
        |threads| {
            let mut builder = tokio::runtime::Builder::new_multi_thread();
            builder.worker_threads(threads.parse().unwrap());
            builder
        },
    );
    builder.enable_all().build().unwrap()
}

pub fn redis_rs(url: &str) -> redis::Client {
    let info = url.into_connection_info().unwrap();
    redis::Client::open(info.set_tcp_settings(TcpSettings::default().set_nodelay(true))).unwrap()
}

pub async fn fred(url: &str, policy: Option<ReconnectPolicy>) -> fred::prelude::Client {
    let mut builder = Builder::from_config(Config::from_url(url).unwrap());
    builder.with_connection_config(|config| {
        config.tcp = TcpConfig { nodelay: Some(true), ..TcpConfig::default() };
    });
    if let Some(policy) = policy {
        builder.set_policy(policy);
    }
    let client = builder.build().unwrap();
    client.init().await.unwrap();
    client
}

impl Clients {
    pub fn connect(url: &str) -> Self {
        let runtime = runtime();
        let patient = AsyncConnectionConfig::new().set_response_timeout(None);
        let (verdis, redis_rs, fred) = runtime.block_on(async {
            (
                verdis::Client::connect(url).await.unwrap(),
                redis_rs(url).get_multiplexed_async_connection_with_config(&patient).await.unwrap(),
                fred(url, None).await,
            )
        });
        Self { verdis, redis_rs, fred, runtime }
    }

    pub fn wait<T>(&self, future: impl Future<Output = T>) -> T {
        self.runtime.block_on(future)
    }
}
