//! What a file is known by: its commands, however they were written down. No I/O.

use std::collections::BTreeSet;

use super::chunk::{Chunk, Role};

/// Short pieces are gathered up to this size, since hashing them one by one is slow.
const BUFFER_BYTES: usize = 32 << 10;
pub(crate) const MAX_IDS_PER_FILE: usize = 50_000;

#[derive(Clone, Debug, Default)]
pub(crate) struct Identity {
    /// A digest of the commands, with their groups, databases and ids.
    pub(crate) commands: String,
    /// The digests of the ids that apply once. Of too many, it has the smallest.
    pub(crate) ids: BTreeSet<u64>,
    /// The databases that the commands run in.
    pub(crate) databases: BTreeSet<i64>,
}

/// Its digest is a stored format. It must not depend on where chunks end.
#[derive(Default)]
pub(crate) struct Digester {
    hasher: blake3::Hasher,
    buffer: Vec<u8>,
    database: Option<i64>,
    identity: Identity,
}

impl Digester {
    /// Takes the first `len` lines of the file's next chunk. The file starts in `database`.
    pub(crate) fn add(&mut self, chunk: &Chunk, len: usize, database: i64) {
        if len == 0 {
            return;
        }
        if self.database != chunk.database {
            self.database = chunk.database;
            self.write(format!("database {:?}", chunk.database).as_bytes());
        }
        if !chunk.is_select() {
            self.identity.databases.insert(chunk.database.unwrap_or(database));
        }
        self.add_lines(chunk, len);
    }

    pub(crate) fn finish(mut self) -> Identity {
        Identity { commands: self.digest(), ..self.identity }
    }

    fn add_lines(&mut self, chunk: &Chunk, len: usize) {
        for place in 0..len {
            let line = &chunk.lines[place];
            let is_in_row = place > 0 && chunk.lines[place - 1].number == line.number;
            let (mark, has_command) = match line.role {
                Role::Command if is_in_row => (b'+', true),
                Role::Command | Role::InnerSelect => (b'C', true),
                Role::Multi => (b'M', false),
                Role::Exec => (b'E', false),
                Role::Select => (b'S', false),
            };
            self.buffer.push(mark);
            if let Some(id) = line.op.as_ref().filter(|_| chunk.uses_receipts) {
                self.buffer.push(b'#');
                self.write(id.as_bytes());
                self.add_id(id_digest(id));
            }
            let Some(mut arguments) = chunk.batch.arguments(line.index).filter(|_| has_command)
            else {
                continue;
            };
            self.buffer.extend((arguments.len() as u32).to_le_bytes());
            match arguments.next().unwrap_or_default() {
                name if name.iter().any(u8::is_ascii_lowercase) && name.len() < BUFFER_BYTES => {
                    self.write(&name.to_ascii_uppercase());
                }
                name => self.write(name),
            }
            arguments.for_each(|argument| self.write(argument));
        }
    }

    fn add_id(&mut self, digest: u64) {
        let ids = &mut self.identity.ids;
        if ids.len() < MAX_IDS_PER_FILE {
            ids.insert(digest);
        } else if ids.last() > Some(&digest) && ids.insert(digest) {
            ids.pop_last();
        }
    }

    #[inline]
    fn write(&mut self, bytes: &[u8]) {
        self.buffer.extend((bytes.len() as u32).to_le_bytes());
        if self.buffer.len() + bytes.len() < BUFFER_BYTES {
            self.buffer.extend_from_slice(bytes);
        } else {
            self.hasher.update(&self.buffer).update(bytes);
            self.buffer.clear();
        }
    }

    fn digest(&mut self) -> String {
        self.hasher.update(&self.buffer);
        self.buffer.clear();
        self.hasher.finalize().to_hex()[..32].to_owned()
    }
}

/// A stored format: the first 64 bits of the id's BLAKE3.
pub(crate) fn id_digest(id: &str) -> u64 {
    u64::from_be_bytes(blake3::hash(id.as_bytes()).as_bytes().as_chunks().0[0])
}
