//! A command file reads the same through any buffer, and its commands survive being written out.
#![no_main]

use std::io::BufReader;

use verdis_jobs::input::{Format, InputError, Reader, quote};

#[derive(Debug, PartialEq)]
struct Command {
    line: u64,
    op: Option<String>,
    arguments: Vec<Vec<u8>>,
}

fn read(file: &[u8], format: Option<Format>, buffer: usize) -> (Vec<Command>, Option<InputError>) {
    let mut reader = Reader::new(BufReader::with_capacity(buffer, file), format);
    let mut commands = Vec::new();
    loop {
        match reader.next() {
            Ok(Some(record)) => commands.push(Command {
                line: record.line,
                op: record.op.clone(),
                arguments: record.arguments().map(<[u8]>::to_vec).collect(),
            }),
            end => return (commands, end.err()),
        }
    }
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let [choice, file @ ..] = data else { return };
    let formats = [None, Some(Format::Text), Some(Format::Resp), Some(Format::Jsonl)];
    let format = formats[usize::from(choice % 4)];
    let whole = read(file, format, file.len() + 1);
    assert_eq!(read(file, format, usize::from(choice / 4) + 1), whole);

    for Command { arguments, .. } in whole.0 {
        assert!(!arguments.is_empty());
        let text = quote(arguments.iter().map(Vec::as_slice)).into_bytes();
        for file in [text, redis::pack_command(&arguments)] {
            let expected = Command { line: 1, op: None, arguments: arguments.clone() };
            assert_eq!(read(&file, None, 64), (vec![expected], None));
        }
    }
});
