use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use testkit::wait_until;
use verdis::internal::Splitter;
use verdis::internal::command;

use crate::support::{Desk, Running};

/// For tests that are not about time: on a loaded machine, no deadline may pass by accident.
pub(crate) const PATIENT: &str = "--retry-for 50s --timeout 20s";

pub(crate) struct Proxy {
    pub(crate) running: Running,
    pub(crate) desk: Desk,
    pub(crate) address: String,
}

impl Proxy {
    pub(crate) fn start(url: &str, flags: &str) -> Self {
        let desk = Desk::new(url.to_owned());
        let listen = if flags.contains("--listen") { "" } else { "--listen 0" };
        let mut running = desk.spawn(&format!("proxy {listen} --metrics 0 {flags}"));
        let said = |start| {
            let log = desk.read("stderr");
            log.split_inclusive('\n')
                .find_map(|line| Some(line.strip_prefix(start)?.strip_suffix('\n')?.to_owned()))
        };
        wait_until("it listens", || {
            assert!(!running.has_ended(), "{}", desk.read("stderr"));
            said("listening on ").is_some()
        });
        let address = said("listening on ").unwrap();
        Self { running, desk, address }
    }

    pub(crate) fn url(&self) -> String {
        format!("redis://{}", self.address)
    }

    pub(crate) fn connect(&self) -> Wire {
        Wire::to(&self.address)
    }

    /// The value of `verdis_proxy_<name>`.
    pub(crate) fn metric(&self, name: &str) -> u64 {
        let page = self.desk.metrics();
        let start = format!("verdis_proxy_{name} ");
        page.lines().find_map(|line| line.strip_prefix(&start)).unwrap().parse().unwrap()
    }
}

/// The client takes what replies there are, waits for the next until its timeout, and hangs up.
pub(crate) fn time_out(mut client: Wire) {
    client.socket.set_read_timeout(Some(Duration::from_millis(300))).unwrap();
    // Unlike one read, this goes on after a signal. An early hang-up would not count as a timeout.
    _ = std::io::copy(&mut client.socket, &mut std::io::sink());
    // Closing alone would wait for any child process that another test has forked and not yet started.
    _ = client.socket.shutdown(std::net::Shutdown::Both);
}

/// A client that shows each frame as it came, with spaces for line ends.
pub(crate) struct Wire {
    pub(crate) socket: TcpStream,
    frames: Splitter,
}

impl Wire {
    pub(crate) fn to(address: &str) -> Self {
        let socket = TcpStream::connect(address.trim_start_matches("redis://")).unwrap();
        socket.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        Self { socket, frames: Splitter::new(usize::MAX) }
    }

    /// Sends commands that `;` separates, in one piece.
    pub(crate) fn send(&mut self, commands: &str) {
        let encode = |line: &str| command(&shlex::split(line).unwrap());
        self.socket.write_all(&commands.split(';').flat_map(encode).collect::<Vec<_>>()).unwrap();
    }

    /// The next frame, or `closed`.
    pub(crate) fn next(&mut self) -> String {
        loop {
            if let Some(frame) = self.frames.next_frame().unwrap() {
                return String::from_utf8_lossy(&frame).trim_end().replace("\r\n", " ");
            }
            let mut bytes = [0; 16 << 10];
            match self.socket.read(&mut bytes) {
                Ok(0) => return "closed".to_owned(),
                // A child of another test has ended, and a read with a timeout does not restart.
                Err(error) if error.kind() == std::io::ErrorKind::Interrupted => {}
                read => self.frames.buffer().extend_from_slice(&bytes[..read.unwrap()]),
            }
        }
    }

    /// Sends commands, and gives a frame for each.
    pub(crate) fn ask(&mut self, commands: &str) -> String {
        self.send(commands);
        commands.split(';').map(|_| self.next()).collect::<Vec<_>>().join("; ")
    }

    /// As `ask`, with only the first word of each frame.
    pub(crate) fn codes(&mut self, commands: &str) -> String {
        self.send(commands);
        let code = |_| self.next().split(' ').next().unwrap().to_owned();
        commands.split(';').map(code).collect::<Vec<_>>().join(" ")
    }

    pub(crate) fn has_bytes(&self) -> bool {
        self.socket.set_nonblocking(true).unwrap();
        let has_bytes = self.socket.peek(&mut [0]).is_ok();
        self.socket.set_nonblocking(false).unwrap();
        has_bytes
    }

    /// Waits for a reply that does not come, as a client does until its timeout.
    pub(crate) fn wait_in_vain(&mut self) {
        self.stays_silent_for(Duration::from_millis(600));
    }

    #[track_caller]
    pub(crate) fn stays_silent_for(&mut self, time: Duration) {
        self.socket.set_read_timeout(Some(time)).unwrap();
        assert!(self.socket.peek(&mut [0]).is_err(), "a reply has come: {}", self.next());
        self.socket.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    }

    /// Every frame until the connection closes.
    pub(crate) fn rest(&mut self) -> Vec<String> {
        std::iter::repeat_with(|| self.next()).take_while(|frame| frame != "closed").collect()
    }
}
