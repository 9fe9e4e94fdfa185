//! What the model's servers answer: redirects, refusals, MULTI, WATCH and Verdis's two scripts.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use fastrand::Rng;
use serde_json::{Value, json};

use super::Seen;
use crate::resp::Reply;
use crate::topology::slot_of;
use crate::verdict::CommandTable;

/// Two slots with two keys each. These keys always exist.
pub(crate) const KEYS: [[&str; 2]; 2] = [["{a}1", "{a}2"], ["{b}1", "{b}2"]];
/// In the model, a script can run only the first of each pair.
pub(crate) const WRITES: [&str; 2] = ["RPUSH", "LPUSH"];
pub(crate) const READS: [&str; 2] = ["LINDEX", "LPOS"];
const NODES: usize = 3;

pub(crate) fn command_table() -> Arc<CommandTable> {
    let entry = |name: &str, flags: &[&str]| {
        let (count, flags) = (flags.len(), flags.join("\r\n+"));
        format!("*6\r\n+{name}\r\n:3\r\n*{count}\r\n+{flags}\r\n:1\r\n:1\r\n:1\r\n")
    };
    let table = array(&[
        entry(WRITES[0], &["write"]),
        entry(WRITES[1], &["write", "noscript"]),
        entry(READS[0], &["readonly"]),
        entry(READS[1], &["readonly", "noscript"]),
    ]);
    Arc::new(CommandTable::parse(Reply::new(table.as_bytes())))
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Layout {
    #[default]
    Single,
    Sentinel,
    Cluster,
}

pub(super) struct Run {
    pub(super) token: usize,
    pub(super) database: i64,
    pub(super) is_watched: bool,
    /// A failover has taken it back.
    pub(super) is_undone: bool,
}

/// What a server knows of one connection.
#[derive(Default)]
pub(super) struct Peer {
    pub(super) node: usize,
    database: i64,
    is_asking: bool,
    /// After WATCH, whether it is still unbroken.
    watch: Option<bool>,
    /// A session key that it watches, and how often that had been written then.
    watched_key: Option<(String, Option<usize>)>,
    /// After MULTI, the commands so far.
    queued: Option<Vec<Vec<String>>>,
    has_queue_error: bool,
}

impl Peer {
    pub(super) fn new(node: usize, database: i64) -> Self {
        Self { node, database, ..Self::default() }
    }

    pub(super) fn break_watch(&mut self) {
        self.watch = self.watch.map(|_| false);
    }
}

/// Receipts and session keys, as fields by key.
type Stored = HashMap<String, HashMap<String, String>>;

struct Migration {
    slot: usize,
    target: usize,
    moved: HashSet<String>,
}

#[derive(Default)]
pub(crate) struct Servers {
    pub(crate) layout: Layout,
    /// The master of each slot of [`KEYS`].
    pub(crate) owners: [usize; 2],
    pub(crate) seen: Seen,
    pub(super) history: Vec<Run>,
    stored: Stored,
    /// How often each session key has been written.
    versions: HashMap<String, usize>,
    /// What the replicas have: the history's length, and the stored keys then.
    replicated: (usize, Stored),
    migration: Option<Migration>,
    /// The keys for which a node has ever answered ASK.
    asked_for: HashSet<String>,
    /// The error with which the servers refuse commands for now.
    refusal: Option<&'static str>,
    has_script: [bool; NODES],
}

impl Servers {
    pub(super) fn new(layout: Layout) -> Self {
        Self { layout, owners: [0, usize::from(layout == Layout::Cluster)], ..Self::default() }
    }

    /// Replicas catch up, keys migrate, and refusals pass.
    pub(super) fn step(&mut self, random: &mut Rng) {
        match (random.usize(..24), &mut self.migration) {
            (0 | 1, _) => self.replicated = (self.history.len(), self.stored.clone()),
            (2..6, _) => self.refusal = None,
            (6 | 7, Some(Migration { moved, .. })) => moved.extend(self.stored.keys().cloned()),
            (8..11, Some(Migration { slot, moved, .. })) => {
                moved.insert(KEYS[*slot][random.usize(..2)].to_owned());
            }
            (11, Some(Migration { slot, target, .. })) => {
                (self.owners[*slot], self.migration) = (*target, None);
            }
            _ => {}
        }
    }

    pub(super) fn disturb(&mut self, random: &mut Rng) -> &'static str {
        match random.usize(..4) {
            0 | 1 if self.layout == Layout::Cluster && self.migration.is_none() => {
                let slot = random.usize(..2);
                let target = (self.owners[slot] + random.usize(1..NODES)) % NODES;
                self.migration = Some(Migration { slot, target, moved: HashSet::new() });
                "migration"
            }
            2 => {
                self.has_script = [false; NODES];
                "script flush"
            }
            _ => self.refusal.insert(["OOM", "BUSY", "LOADING", "NOREPLICAS"][random.usize(..4)]),
        }
    }

    /// Lagging replicas take over. A single server restarts from an old snapshot.
    pub(super) fn fail_over(&mut self) -> &'static str {
        self.history[self.replicated.0..].iter_mut().for_each(|run| run.is_undone = true);
        self.stored = self.replicated.1.clone();
        self.migration = None;
        self.has_script = [false; NODES];
        if self.layout != Layout::Single {
            self.owners = self.owners.map(|node| (node + 1) % NODES);
        }
        "failover"
    }

    pub(super) fn evict(&mut self) -> &'static str {
        self.stored.clear();
        self.versions.values_mut().for_each(|version| *version += 1);
        "eviction"
    }

    /// The reply, and the tokens of the operations that it refuses.
    pub(super) fn answer(&mut self, peer: &mut Peer, words: &[&str]) -> (String, Vec<usize>) {
        let mut tokens: Vec<_> = words.iter().filter_map(|word| token(word)).collect();
        if words[0] == "EXEC" {
            tokens.extend(peer.queued.iter().flatten().flatten().filter_map(|word| token(word)));
        }
        let runs_before = self.history.len();
        let reply = self.reply(peer, words).unwrap_or_else(|line| format!("-{line}\r\n"));
        peer.is_asking = words[0] == "ASKING" || (peer.is_asking && peer.queued.is_some());
        let is_refusal = reply.starts_with('-') || reply.contains("refused");
        tokens.retain(|_| is_refusal && self.history.len() == runs_before);
        (reply, tokens)
    }

    fn reply(&mut self, peer: &mut Peer, words: &[&str]) -> Result<String, String> {
        match words[0] {
            "ASKING" => {}
            "MULTI" => assert!(peer.queued.replace(Vec::new()).is_none(), "MULTI inside MULTI"),
            "EXEC" => return self.exec(peer),
            "SELECT" => peer.database = words[1].parse().unwrap(),
            "WATCH" if words[1].contains("session") => {
                self.admit(peer, &[words.to_vec()])?;
                peer.watched_key =
                    Some((words[1].to_owned(), self.versions.get(words[1]).copied()));
            }
            "WATCH" => peer.watch = peer.watch.or(Some(true)),
            "UNWATCH" => (peer.watch, peer.watched_key) = (None, None),
            _ => {
                let admitted = self.admit(peer, &[words.to_vec()]);
                let Some(queued) = &mut peer.queued else {
                    return admitted.map(|()| self.run(peer, words, false));
                };
                queued.push(words.iter().map(|&word| word.to_owned()).collect());
                peer.has_queue_error |= admitted.is_err();
                return admitted.map(|()| "+QUEUED\r\n".to_owned());
            }
        }
        Ok("+OK\r\n".to_owned())
    }

    fn exec(&mut self, peer: &mut Peer) -> Result<String, String> {
        let (queued, watch) = (peer.queued.take().expect("EXEC without MULTI"), peer.watch.take());
        let watched_key = peer.watched_key.take();
        if std::mem::take(&mut peer.has_queue_error) {
            return Err("EXECABORT Transaction discarded because of previous errors.".to_owned());
        }
        let commands: Vec<Vec<_>> =
            queued.iter().map(|words| words.iter().map(String::as_str).collect()).collect();
        self.admit(peer, &commands).map_err(|line| match line.starts_with(['M', 'A', 'T']) {
            true => line,
            false => format!("EXECABORT Transaction discarded because of: {line}"),
        })?;
        if watched_key.is_some_and(|(key, version)| self.versions.get(&key).copied() != version) {
            assert!(watch.is_none(), "the session's WATCH breaks the caller's block");
            self.seen.insert("blocked MULTI");
            return Ok("*-1\r\n".to_owned());
        }
        if watch == Some(false) {
            return Ok("*-1\r\n".to_owned());
        }
        let replies = commands.iter().map(|words| self.run(peer, words, watch.is_some()));
        Ok(array(&replies.collect::<Vec<_>>()))
    }

    /// The checks that a server makes before it runs or queues commands.
    fn admit(&mut self, peer: &Peer, commands: &[Vec<&str>]) -> Result<(), String> {
        let keys: Vec<_> = commands.iter().flat_map(|words| keys_of(words)).copied().collect();
        let writes = commands.iter().any(|words| WRITES.contains(&words[0]));
        if let Some((code, slot, node)) = self.redirect(peer, &keys) {
            self.seen.insert(code);
            return Err(format!("{code} {slot} node:{node}"));
        }
        match self.refusal {
            Some(code) if writes || matches!(code, "BUSY" | "LOADING") => Err(format!("{code} no")),
            _ => Ok(()),
        }
    }

    fn redirect(&mut self, peer: &Peer, keys: &[&str]) -> Option<(&'static str, u16, usize)> {
        let number = slot_of(keys.first()?.as_bytes());
        let slot = usize::from(number != slot_of(KEYS[0][0].as_bytes()));
        let owner = self.owners[slot];
        if self.layout != Layout::Cluster {
            return (peer.node != owner).then_some(("READONLY", 0, owner));
        }
        assert!(keys.iter().all(|key| slot_of(key.as_bytes()) == number), "CROSSSLOT {keys:?}");
        let migration = self.migration.as_mut().filter(|migration| migration.slot == slot);
        let Some(Migration { target, moved, .. }) =
            migration.filter(|to| peer.node == owner || (peer.node == to.target && peer.is_asking))
        else {
            return (peer.node != owner).then_some(("MOVED", number, owner));
        };
        let exists = |key: &str| KEYS[slot].contains(&key) || self.stored.contains_key(key);
        let is_here = |key: &str| exists(key) && moved.contains(key) == (peer.node != owner);
        let here = keys.iter().filter(|key| is_here(key)).count();
        if here == keys.len() {
            None
        } else if peer.node == owner && here == 0 {
            self.asked_for.extend(keys.iter().map(|&key| key.to_owned()));
            Some(("ASK", number, *target))
        } else if keys.iter().any(|key| *key != keys[0]) {
            Some(("TRYAGAIN", number, owner))
        } else {
            moved.extend((!exists(keys[0])).then(|| keys[0].to_owned()));
            None
        }
    }

    fn run(&mut self, peer: &Peer, words: &[&str], is_watched: bool) -> String {
        if let ["HSET", key, "position", number, field, _] = words {
            self.seen.insert("MULTI");
            let kept = ((*field).to_owned(), format!("{number} {}", array(&[bulk("ran")])));
            let position = ("position".to_owned(), (*number).to_owned());
            self.write(key).extend([kept, position]);
        }
        if words[0] == "HGET" {
            let has_position =
                self.stored.get(words[1]).is_some_and(|key| key.contains_key(words[2]));
            return if has_position { bulk("1") } else { "$-1\r\n".to_owned() };
        }
        if matches!(words[0], "HSET" | "PEXPIRE") {
            return ":1\r\n".to_owned();
        }
        if !words[0].starts_with("EVAL") {
            if self.refusal == Some("OOM") && WRITES.contains(&words[0]) {
                return "-OOM no\r\n".to_owned();
            }
            let is_owner = peer.node == self.owners[usize::from(KEYS[1].contains(&words[1]))];
            let has_moved = self.migration.as_ref().is_some_and(|to| to.moved.contains(words[1]));
            assert!(
                is_owner || has_moved || self.asked_for.contains(words[1]),
                "on the wrong node"
            );
            let (token, database) = (token(words[2]).unwrap(), peer.database);
            self.history.push(Run { token, database, is_watched, is_undone: false });
            return format!(":{}\r\n", self.history.len() - 1);
        }
        self.has_script[peer.node] |= words[0] == "EVAL";
        if !self.has_script[peer.node] {
            self.seen.insert("NOSCRIPT");
            return "-NOSCRIPT no\r\n".to_owned();
        }
        let keys = keys_of(words);
        if words[3 + keys.len()].len() <= 2 {
            return self.short_cut(peer, keys, &words[3 + keys.len()..]);
        }
        let header: Value = serde_json::from_str(words[3 + keys.len()]).unwrap();
        let commands = words[4 + keys.len()..].chunks(3).collect();
        let call = Call { peer, keys, header, commands, is_watched };
        if call.header["units"].is_array() { self.receipts(&call) } else { self.session(&call) }
    }

    /// As `session/short_cut.lua`. Its commands are all the same write, so they are one run.
    fn short_cut(&mut self, peer: &Peer, keys: &[&str], words: &[&str]) -> String {
        let [field, previous, number, _, runs, name, tokens @ ..] = words else { unreachable!() };
        let position = self.stored.get(keys[0]).and_then(|fields| fields.get("position"));
        if position.is_none_or(|position| position != previous) || self.refusal.is_some() {
            self.seen.insert("unusual");
            return array(&[bulk("unusual")]);
        }
        let commands: Vec<_> =
            keys[1..].iter().zip(tokens).map(|(key, token)| [*name, key, token]).collect();
        let header =
            json!({"mode": "session", "field": field, "previous": previous, "number": number});
        let commands = commands.iter().map(|words| &words[..]).collect();
        let answer = self.session(&Call { peer, keys, header, commands, is_watched: false });
        let lone =
            answer.strip_prefix(&format!("*2\r\n{}", bulk("ran"))).filter(|_| runs.is_empty());
        lone.unwrap_or(&answer).to_owned()
    }

    /// As `session/session.lua`.
    fn session(&mut self, call: &Call<'_>) -> String {
        let (key, text) = (call.keys[0], |name| call.header[name].as_str().unwrap().to_owned());
        let refused = (self.refusal == Some("NOREPLICAS")).then(|| status("refused", "NOREPLICAS"));
        if text("mode") == "open" {
            return refused.unwrap_or_else(|| {
                if let Some(old) = call.keys.get(1).filter(|old| self.stored.contains_key(**old)) {
                    self.write(old).remove("position");
                }
                self.write(key);
                self.stored.insert(key.to_owned(), [("position".into(), "0".into())].into());
                array(&[bulk("opened"), ":0\r\n".to_owned()])
            });
        }
        let field = |name: &str| self.stored.get(key)?.get(name);
        let (Some(position), number) = (field("position"), text("number")) else {
            self.seen.insert("gone");
            return array(&[bulk("gone")]);
        };
        if *position != text("previous") {
            if position.parse::<u64>().unwrap() < number.parse().unwrap() {
                self.seen.insert("gap");
                return status("gap", position);
            }
            let kept = field(&text("field")).and_then(|kept| kept.strip_prefix(&(number + " ")));
            let answer = kept.map(|kept| kept.replace(&bulk("ran"), &bulk("found")));
            self.seen.insert("found");
            return answer.unwrap_or_else(|| array(&[bulk("interrupted")]));
        }
        if text("mode") == "look" {
            self.seen.insert("absent");
            return array(&[bulk("absent")]);
        }
        if let Some(refused) = refused {
            return refused;
        }
        let word = if text("mode") == "fence" { "void" } else { "ran" };
        self.seen.insert(word);
        let mut replies = vec![bulk(word)];
        replies
            .extend(call.commands.iter().map(|words| self.run(call.peer, words, call.is_watched)));
        let kept = (text("field"), format!("{number} {}", array(&replies)));
        self.write(key).extend([kept, ("position".to_owned(), number)]);
        array(&replies)
    }

    /// The fields of a session key, whose WATCHes are now broken.
    fn write(&mut self, key: &str) -> &mut HashMap<String, String> {
        *self.versions.entry(key.to_owned()).or_default() += 1;
        self.stored.entry(key.to_owned()).or_default()
    }

    /// As `receipt/once.lua`, in the modes `once` and `look`.
    fn receipts(&mut self, call: &Call<'_>) -> String {
        let mut steps = call.header["steps"].as_array().unwrap().iter();
        let (mut commands, mut answers) = (call.commands.iter(), vec![bulk("many")]);
        for (unit, key) in call.header["units"].as_array().unwrap().chunks(6).zip(call.keys) {
            let own_steps = steps.by_ref().take(unit[0].as_u64().unwrap().try_into().unwrap());
            let count = own_steps.filter(|size| size.as_i64() > Some(0)).count();
            let own: Vec<_> = commands.by_ref().take(count).collect();
            answers.push(if let Some(receipt) = self.stored.get(*key) {
                self.seen.insert("found");
                receipt["answer"].clone()
            } else if call.header["mode"] == "look" {
                self.seen.insert("absent");
                array(&[bulk("absent")])
            } else if let Some(code) = self.refusal {
                status("refused", code)
            } else {
                let replies: String =
                    own.iter().map(|words| self.run(call.peer, words, false)).collect();
                let found = array(&["found", &replies, unit[1].as_str().unwrap()].map(bulk));
                self.stored.insert((*key).to_owned(), [("answer".to_owned(), found)].into());
                status("ran", &replies)
            });
        }
        if answers.len() == 2 { answers.remove(1) } else { array(&answers) }
    }
}

/// A call of one of Verdis's scripts.
struct Call<'a> {
    peer: &'a Peer,
    keys: &'a [&'a str],
    header: Value,
    commands: Vec<&'a [&'a str]>,
    is_watched: bool,
}

fn keys_of<'a>(words: &'a [&'a str]) -> &'a [&'a str] {
    match words[0] {
        "EVAL" | "EVALSHA" => &words[3..][..words[2].parse().unwrap()],
        _ => &words[1..2],
    }
}

fn token(word: &str) -> Option<usize> {
    word.strip_prefix('#')?.parse().ok()
}

fn bulk(text: &str) -> String {
    format!("${}\r\n{text}\r\n", text.len())
}

fn array(frames: &[String]) -> String {
    format!("*{}\r\n{}", frames.len(), frames.concat())
}

fn status(word: &str, detail: &str) -> String {
    array(&[word, detail].map(bulk))
}
