//! Counts five visits with ordinary redis-rs code. Only the constructor differs with Verdis.
//!
//! `cargo run --example visits -- URL redis-rs` counts one twice if its reply is lost, and
//! `cargo run --example visits -- URL verdis` does not.

use verdis::redis::{self, Commands, ConnectionLike, RedisResult};

/// Connects and tries again after a broken connection, as most services do.
fn count<C: ConnectionLike>(key: &str, connect: impl Fn() -> RedisResult<C>) -> RedisResult<i64> {
    let (mut connection, mut total) = (connect()?, 0);
    for _ in 0..5 {
        total = match connection.incr(key, 1) {
            Err(error) if error.is_io_error() => {
                connection = connect()?;
                connection.incr(key, 1)?
            }
            result => result?,
        };
    }
    Ok(total)
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [url, client] = &arguments[..] else {
        return Err("give a URL, and redis-rs or verdis".into());
    };
    let (url, key) = (url.as_str(), format!("verdis-demo:visits:{client}"));
    let total = match client.as_str() {
        "redis-rs" => count(&key, || redis::Client::open(url)?.get_connection())?,
        "verdis" => count(&key, || {
            Ok(verdis::Client::builder(url).exactly_once(true).connect_blocking()?)
        })?,
        _ => return Err("the client is redis-rs or verdis".into()),
    };
    println!("5 visits, and the counter says {total}");
    Ok(())
}
