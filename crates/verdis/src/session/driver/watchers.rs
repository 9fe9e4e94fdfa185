//! Moves the bytes of the watchers that wake waiting pops.

use std::collections::HashMap;
use std::future::poll_fn;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use bytes::Bytes;
use tokio::time::{sleep, sleep_until, timeout};

use crate::connection::{Address, RawConnection, Request, Settings, lock};
use crate::resp::Reply;
use crate::session::pop::Watcher;
use crate::verdict::{Cause, Error};

/// A silent connection gets a PING after this long, and is given up after as long again.
const SILENCE: Duration = Duration::from_secs(2);
/// How long pops poll after a connection could not be made, and after a command was denied.
const AFTER_OUTAGE: Duration = Duration::from_secs(1);
const AFTER_DENIAL: Duration = Duration::from_secs(60);

/// A server, the AUTH command if the login is not that of the settings, and a database.
pub(crate) type Place = (Address, Option<Bytes>, i64);

#[derive(Default)]
pub(crate) struct Watchers(Mutex<HashMap<Place, Weak<Watcher>>>);

impl Watchers {
    /// It connects when a pop first waits, and ends when nobody has it any more.
    pub(crate) fn get(&self, settings: &Arc<Settings>, place: Place) -> Arc<Watcher> {
        let mut all = lock(&self.0);
        all.retain(|_, watcher| watcher.strong_count() > 0);
        all.get(&place).and_then(Weak::upgrade).unwrap_or_else(|| {
            let watcher = Arc::<Watcher>::default();
            all.insert(place.clone(), Arc::downgrade(&watcher));
            tokio::spawn(run(Running(watcher.clone()), settings.clone(), place));
            watcher
        })
    }
}

/// If the task ends with its runtime, the pops that still have the watcher must poll.
struct Running(Arc<Watcher>);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.lost(true);
    }
}

async fn run(running: Running, settings: Arc<Settings>, place: Place) {
    let watcher = &running.0;
    while Arc::strong_count(watcher) > 1 {
        if !watcher.has_waits() {
            _ = timeout(SILENCE, poll_fn(|context| watcher.poll_news(context))).await;
            continue;
        }
        let started = Instant::now();
        let connected = timeout(SILENCE * 2, connect(watcher, &settings, &place)).await;
        let error = match connected.unwrap_or_else(|_| Err(Cause::Timeout.into())) {
            Ok(mut connection) => carry(watcher, &mut connection).await.err(),
            Err(error) => Some(error),
        };
        let pause = match &error {
            Some(error) if !error.cause().is_transient() => AFTER_DENIAL,
            Some(_) if started.elapsed() < SILENCE || !watcher.is_connected() => AFTER_OUTAGE,
            _ => Duration::ZERO,
        };
        if let Some(error) = error {
            tracing::debug!(
                "blocking pops poll for now, since their keys cannot be watched: {error}"
            );
        }
        watcher.lost(!pause.is_zero());
        sleep(pause).await;
        watcher.lost(false);
    }
}

async fn connect(
    watcher: &Watcher,
    settings: &Settings,
    place: &Place,
) -> Result<RawConnection, Error> {
    let (address, login, database) = place;
    let mut request = Request::default();
    let own_login = settings.login_arguments().await?;
    match login {
        Some(login) => request.push_encoded(login, 1),
        None if own_login.is_empty() => {}
        None => request.push([&["AUTH".to_owned()], &own_login[..]].concat()),
    }
    request.push(["HELLO", "3"]);
    if *database != 0 {
        request.push(["SELECT", &database.to_string()]);
    }
    Watcher::greet(&mut request);
    let mut connection = RawConnection::dial(settings, address).await?;
    connection.send(&request).await?;
    let mut last = Bytes::new();
    for _ in 0..request.commands {
        last = connection.frame().await?;
        Error::check("the setup of a watcher", Some(Reply::new(&last)))?;
    }
    match watcher.connected(Reply::new(&last)) {
        true => Ok(connection),
        false => Err(Error::new(Cause::Unsupported, "the server does not tell its own address")),
    }
}

/// Ends well once nobody has the watcher.
async fn carry(watcher: &Arc<Watcher>, connection: &mut RawConnection) -> Result<(), Error> {
    let mut heard_at = Instant::now();
    while Arc::strong_count(watcher) > 1 {
        let (now, mut request) = (Instant::now(), Request::default());
        if heard_at + SILENCE <= now {
            if watcher.is_waiting() {
                return Err(Cause::Timeout.into());
            }
            heard_at = now;
            if watcher.has_waits() {
                watcher.ping(&mut request);
            }
        }
        let was_waiting = watcher.is_waiting();
        let next = watcher.output(now, &mut request);
        if request.commands > 0 {
            heard_at = if was_waiting { heard_at } else { now };
            timeout(SILENCE, connection.send(&request)).await.map_err(|_| Cause::Timeout)??;
        }
        let wake = next.map_or(heard_at + SILENCE, |next| next.min(heard_at + SILENCE));
        tokio::select! {
            biased;
            frame = connection.frame() => {
                heard_at = Instant::now();
                if !watcher.frame(Reply::new(&frame?), heard_at) {
                    return Err(Error::new(Cause::Denied, "the length of a key may not be read"));
                }
            }
            () = poll_fn(|context| watcher.poll_news(context)) => {}
            () = sleep_until(wake.into()) => {}
        }
    }
    Ok(())
}
