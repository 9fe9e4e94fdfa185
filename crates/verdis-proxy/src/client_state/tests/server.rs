//! A model of one server with one list, and of what a session's script does on it.

use std::collections::{BTreeSet, HashMap};

use serde_json::{Value, json};

const TABLE: &str = "*4\r\n\
    *6\r\n+ping\r\n:1\r\n*0\r\n:0\r\n:0\r\n:0\r\n\
    *6\r\n+rpush\r\n:3\r\n*1\r\n+write\r\n:1\r\n:1\r\n:1\r\n\
    *6\r\n+llen\r\n:2\r\n*1\r\n+readonly\r\n:1\r\n:1\r\n:1\r\n\
    *6\r\n+xread\r\n:-4\r\n*1\r\n+readonly\r\n:0\r\n:0\r\n:0\r\n";

#[derive(Default)]
struct Key {
    position: u64,
    is_closed: bool,
    /// By field, a call's number and its replies.
    kept: HashMap<String, (u64, Vec<String>)>,
}

#[derive(Default)]
pub(super) struct Server {
    pub(super) list: Vec<String>,
    /// The script's modes and answers that have come up.
    pub(super) seen: BTreeSet<String>,
    keys: HashMap<String, Key>,
}

impl Server {
    pub(super) fn answer(&mut self, words: &[&str]) -> String {
        match words[0] {
            "COMMAND" => TABLE.to_owned(),
            "INFO" => "+run_id:run\r\n".to_owned(),
            "SELECT" => "+OK\r\n".to_owned(),
            "XREAD" => "*-1\r\n".to_owned(),
            "LLEN" => format!(":{}\r\n", self.list.len()),
            "RPUSH" => {
                self.list.push(words[2].to_owned());
                format!(":{}\r\n", self.list.len())
            }
            _ => {
                let (keys, rest) = words[3..].split_at(words[2].parse().unwrap());
                if rest[0].len() <= 2 {
                    return self.short_cut(keys, rest);
                }
                let header: Value = serde_json::from_str(rest[0]).unwrap();
                let (status, parts) = self.script(keys, &header, &rest[1..]);
                self.seen.insert(format!("{} {status}", header["mode"].as_str().unwrap()));
                format!("*{}\r\n+{status}\r\n{}", parts.len() + 1, parts.concat())
            }
        }
    }

    /// As `short_cut.lua`.
    fn short_cut(&mut self, keys: &[&str], words: &[&str]) -> String {
        let [field, previous, number, _, _, name, values @ ..] = words else { unreachable!() };
        let key = &self.keys[keys[0]];
        if key.is_closed || key.position.to_string() != *previous {
            return "*1\r\n+unusual\r\n".to_owned();
        }
        let steps = vec![3; values.len()];
        let header =
            json!({"field": field, "previous": previous, "number": number, "steps": steps});
        let commands: Vec<_> = values.iter().flat_map(|value| [*name, "list", value]).collect();
        let (_, replies) = self.script(keys, &header, &commands);
        format!("*{}\r\n+ran\r\n{}", replies.len() + 1, replies.concat())
    }

    /// As `session.lua`.
    fn script(
        &mut self,
        keys: &[&str],
        header: &Value,
        mut arguments: &[&str],
    ) -> (&'static str, Vec<String>) {
        let text = |name: &str| header[name].as_str().unwrap_or_default();
        let number = |name: &str| text(name).parse::<u64>().unwrap();
        let mode = text("mode");
        if mode == "open" {
            self.keys.insert(keys[0].to_owned(), Key::default());
            if let Some(old) = keys.get(1).and_then(|old| self.keys.get_mut(*old)) {
                old.is_closed = true;
            }
            return ("opened", vec![":0\r\n".to_owned(), "+run\r\n".to_owned()]);
        }
        let key = self.keys.get_mut(keys[0]).unwrap();
        let is_question = matches!(mode, "settle" | "check");
        key.is_closed |= mode == "settle";
        if key.is_closed && !is_question {
            return ("gone", Vec::new());
        }
        if is_question || key.position != number("previous") {
            return match key.kept.get(text("field")) {
                _ if key.position < number("number") => {
                    ("gap", vec![format!("+{}\r\n", key.position)])
                }
                _ if mode == "check" => ("kept", Vec::new()),
                Some((kept, replies)) if *kept == number("number") => ("found", replies.clone()),
                _ => ("interrupted", Vec::new()),
            };
        }
        if mode == "look" {
            return ("absent", Vec::new());
        }
        let mut replies = Vec::new();
        for size in header["steps"].as_array().unwrap().iter().filter_map(Value::as_u64) {
            let command;
            (command, arguments) = arguments.split_at(size as usize);
            replies.push(self.answer(command));
        }
        let key = self.keys.get_mut(keys[0]).unwrap();
        key.position = number("number");
        key.kept.insert(text("field").to_owned(), (key.position, replies.clone()));
        ("ran", replies)
    }
}
