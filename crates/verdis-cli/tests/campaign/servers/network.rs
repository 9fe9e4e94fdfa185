//! The links among servers: replication, the Sentinels' connections, and a Cluster's bus.
//! A node is known by its relay's port.

use std::collections::HashMap;
use std::io;
use std::sync::Mutex;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt, copy, copy_bidirectional};
use tokio::net::TcpStream;
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, timeout_at};

/// What happens to the stream that a replica gets from its master.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Link {
    /// Each byte arrives this late.
    Delayed(Duration),
    /// The replica has lost its connection, and gets no new one. The master only hears nothing.
    Severed,
}

impl Link {
    pub(crate) const SOUND: Self = Self::Delayed(Duration::ZERO);
    pub(crate) const FROZEN: Self = Self::Delayed(Duration::from_secs(3600));
}

#[derive(Default)]
struct State {
    links: HashMap<u16, Link>,
    cut_off: Option<u16>,
}

impl State {
    fn link(&self, master: u16, replica: u16) -> Link {
        match self.cut_off == Some(master) {
            true => Link::Severed,
            false => self.links.get(&replica).copied().unwrap_or(Link::SOUND),
        }
    }
}

#[derive(Default)]
pub(super) struct Network {
    state: watch::Sender<State>,
    /// For each replica, what masters have sent it since its link was severed, or was then on its way.
    missed: Mutex<HashMap<u16, Vec<u8>>>,
}

impl Network {
    pub(super) fn set_link(&self, replica: u16, link: Link) {
        self.state.send_modify(|state| _ = state.links.insert(replica, link));
    }

    /// Only clients reach this node, until the next call.
    pub(super) fn cut_off(&self, node: Option<u16>) {
        self.state.send_modify(|state| state.cut_off = node);
    }

    pub(super) fn take_missed(&self, replica: u16) -> Vec<u8> {
        self.missed.lock().unwrap().remove(&replica).unwrap_or_default()
    }

    /// While one of `nodes` is cut off, the connection is silent. After that it is closed.
    pub(super) async fn carry(
        &self,
        nodes: &[u16],
        mut peer: TcpStream,
        mut server: TcpStream,
    ) -> io::Result<()> {
        let is_cut = |state: &State| state.cut_off.is_some_and(|node| nodes.contains(&node));
        let mut state = self.state.subscribe();
        tokio::select! {
            biased;
            _ = state.wait_for(is_cut) => {}
            ended = copy_bidirectional(&mut peer, &mut server) => return ended.map(drop),
        }
        _ = state.wait_for(|state| !is_cut(state)).await;
        Ok(())
    }

    pub(super) async fn replicate(
        &self,
        (master_port, mut master): (u16, TcpStream),
        (replica_port, mut replica): (u16, TcpStream),
    ) -> io::Result<()> {
        let link = |state: &State| state.link(master_port, replica_port);
        let (mut from_replica, mut to_replica) = replica.split();
        let (mut from_master, mut to_master) = master.split();
        let (sender, mut on_the_way) = mpsc::unbounded_channel();
        let (mut buffer, mut next) = (vec![0; 32 << 10], Vec::new());
        let read = async {
            while let length @ 1.. = from_master.read(&mut buffer).await? {
                _ = sender.send((Instant::now(), buffer[..length].to_vec()));
            }
            Ok(())
        };
        let write = async {
            let mut state = self.state.subscribe();
            while let Some((sent, bytes)) = on_the_way.recv().await {
                next = bytes;
                loop {
                    let Link::Delayed(delay) = link(&state.borrow_and_update()) else {
                        return std::future::pending().await;
                    };
                    let is_due = sent.elapsed() >= delay;
                    if is_due || timeout_at(sent + delay, state.changed()).await.is_err() {
                        break;
                    }
                }
                to_replica.write_all(&next).await?;
                next.clear();
            }
            Ok(())
        };
        let mut state = self.state.subscribe();
        tokio::select! {
            biased;
            _ = state.wait_for(|state| link(state) == Link::Severed) => {}
            ended = read => return ended,
            ended = write => return ended,
            ended = copy(&mut from_replica, &mut to_master) => return ended.map(drop),
        }
        drop(replica);
        let miss = |bytes: &[u8]| {
            self.missed.lock().unwrap().entry(replica_port).or_default().extend_from_slice(bytes);
        };
        miss(&next);
        while let Ok((_, bytes)) = on_the_way.try_recv() {
            miss(&bytes);
        }
        let drain = async {
            while let length @ 1.. = master.read(&mut buffer).await? {
                miss(&buffer[..length]);
            }
            Ok(())
        };
        tokio::select! {
            _ = state.wait_for(|state| link(state) != Link::Severed) => Ok(()),
            ended = drain => ended,
        }
    }
}
