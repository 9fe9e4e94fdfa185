//! A live view of the commands that a server runs, with its keyspace events.
//!
//! MONITOR shows values, and costs a busy server up to two thirds of its pipelined throughput.

mod line;

use std::fmt;
use std::sync::Arc;

pub use line::{KeyEvent, SeenCommand};

use crate::connection::{Delivery, Purpose, RawConnection, Request, in_time};
use crate::context::Context;
use crate::resp::Reply;
use crate::topology::Node;
use crate::verdict::Error;

const SETTING: &str = "notify-keyspace-events";

/// One item of a [`Monitor`]'s feed: a command that ran, or a keyspace event.
pub enum Sighting {
    /// A command ran. Those that were refused before they ran, and administrative ones, do not show.
    Command(SeenCommand),
    /// A key changed.
    Event(KeyEvent),
}

/// A live feed of the commands that one master runs, from any client.
///
/// Dropping it ends the feed, but only [`close`](Self::close) restores a setting that it changed.
pub struct Monitor {
    context: Arc<Context>,
    node: Arc<Node>,
    connection: Option<RawConnection>,
    /// What `notify-keyspace-events` was, if [`enable_events`](Self::enable_events) changed it.
    original: Option<String>,
    /// Whether every change to a key comes with an event, so that a write without one changed nothing.
    pub has_events: bool,
}

impl Monitor {
    pub(crate) async fn of_masters(context: &Arc<Context>) -> Result<Vec<Self>, Error> {
        let new = |node: &Arc<Node>| Self {
            context: context.clone(),
            node: node.clone(),
            connection: None,
            original: None,
            has_events: false,
        };
        Ok(context.topology.routes().await?.masters().iter().map(new).collect())
    }

    /// Turns keyspace events on for all kinds of change, until [`close`](Self::close). Call it before
    /// [`start`](Self::start).
    pub async fn enable_events(&mut self) -> Result<(), Error> {
        let original = self.read_setting().await?;
        if !covers_every_change(&original) {
            let wanted = format!("{original}KA");
            self.original = Some(original);
            self.write_setting(&wanted).await?;
        }
        Ok(())
    }

    /// Starts watching. Every command that runs after this returns will be seen.
    pub async fn start(&mut self) -> Result<(), Error> {
        let topology = &self.context.topology;
        let flags = self.read_setting().await.unwrap_or_default();
        let address = self.node.locate().await?;
        let (mut connection, _) =
            RawConnection::open(&topology.settings, &address, Purpose::database(0)).await?;
        connection.allow_long_lines();
        let by_event = flags.contains('E') && !flags.contains('K');
        let channels = if by_event { "__keyevent@*" } else { "__keyspace@*" };
        let start = async {
            connection.send(&Request::of(["MONITOR"])).await?;
            Error::check("MONITOR", Some(Reply::new(&connection.frame().await?)))?;
            // Subscribing also puts a limit on what the server buffers for this connection.
            connection.send(&Request::of(["PSUBSCRIBE", channels])).await?;
            loop {
                // Lines before the subscription lack their events.
                let frame = connection.frame().await?;
                if !frame.starts_with(b"+") {
                    return Ok::<_, Error>(Reply::new(&frame).as_error().is_none());
                }
            }
        };
        let is_subscribed = in_time(&topology.settings, &address, start).await?;
        self.has_events = is_subscribed && covers_every_change(&flags);
        self.connection = Some(connection);
        Ok(())
    }

    /// Waits for the next command or event. After [`finish`](Self::finish), it returns what was
    /// still on its way and then `None`. Dropping the future loses nothing.
    /// The server hangs up on a reader that falls far behind.
    pub async fn next(&mut self) -> Result<Option<Sighting>, Error> {
        while let Some(connection) = &mut self.connection {
            let frame = connection.frame().await?;
            let reply = Reply::new(&frame);
            if let Some(command) = reply.as_bytes().and_then(SeenCommand::parse) {
                return Ok(Some(Sighting::Command(command)));
            }
            if let Some(event) = KeyEvent::parse(&frame) {
                return Ok(Some(Sighting::Event(event)));
            }
            let word = reply.elements().next().unwrap_or(reply).as_bytes();
            if reply.as_error().is_some()
                || word.is_some_and(|word| word.eq_ignore_ascii_case(b"pong"))
            {
                self.connection = None;
            }
        }
        Ok(None)
    }

    /// Marks the end: [`next`](Self::next) gives what ran before this, and then `None`.
    pub async fn finish(&mut self) -> Result<(), Error> {
        match &mut self.connection {
            Some(connection) => connection.send(&Request::of(["PING"])).await,
            None => Ok(()),
        }
    }

    /// Ends the watch, and restores the event setting if [`enable_events`](Self::enable_events) changed it.
    pub async fn close(mut self) -> Result<(), Error> {
        self.connection = None;
        let Some(original) = self.original.take() else { return Ok(()) };
        self.write_setting(&original).await.map_err(|error| {
            let advice = format!("restore {self} with CONFIG SET {SETTING} \"{original}\"");
            Error::new(error.cause(), format_args!("{error}; {advice}"))
        })
    }

    /// The keys that a command can change, by the server's command table. Before Redis 7 this includes
    /// the keys that a write only reads. A script has none: its commands are seen one by one.
    pub async fn written_keys(&self, command: &SeenCommand) -> Result<Vec<Vec<u8>>, Error> {
        let arguments = command.arguments();
        if !self.context.topology.table().await?.writes(&arguments) {
            return Ok(Vec::new());
        }
        let keys = self.context.topology.key_map(1, |_| command.arguments()).await?;
        Ok(keys.written_keys(0, &arguments).into_iter().map(<[u8]>::to_vec).collect())
    }

    /// The address and name of every connected client that has a name.
    pub async fn client_names(&self) -> Result<Vec<(String, String)>, Error> {
        let delivery = self.ask(&["CLIENT", "LIST"]).await?;
        let list =
            String::from_utf8_lossy(delivery.first("CLIENT LIST")?.as_bytes().unwrap_or_default());
        let named = list.lines().filter_map(|line| {
            let field = |name| line.split(' ').find_map(|field| field.strip_prefix(name));
            let name = field("name=").filter(|name| !name.is_empty())?;
            Some((field("addr=")?.to_owned(), name.to_owned()))
        });
        Ok(named.collect())
    }

    async fn read_setting(&self) -> Result<String, Error> {
        let delivery = self.ask(&["CONFIG", "GET", SETTING]).await?;
        let flags = delivery.first("CONFIG GET")?.field(SETTING).and_then(Reply::as_str);
        flags.map(str::to_owned).ok_or_else(|| Error::unexpected("CONFIG GET"))
    }

    async fn write_setting(&self, flags: &str) -> Result<(), Error> {
        self.ask(&["CONFIG", "SET", SETTING, flags]).await?.first("CONFIG SET").map(drop)
    }

    async fn ask(&self, words: &[&str]) -> Result<Delivery, Error> {
        self.node.ask(&Request::of(words)).await
    }
}

fn covers_every_change(flags: &str) -> bool {
    flags.contains(['K', 'E'])
        && (flags.contains('A') || "g$lshzxet".chars().all(|class| flags.contains(class)))
}

/// The master's address.
impl fmt::Display for Monitor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.node.fmt(f)
    }
}
