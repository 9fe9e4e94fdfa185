//! A table reads the same through any buffer, its lines rise, and no value adds an argument.
#![no_main]

use std::io::BufReader;
use std::sync::LazyLock;

use verdis_jobs::input::{Format, InputError, Reach};
use verdis_jobs::table::{Table, TableReader};

static TABLES: LazyLock<[Table; 2]> = LazyLock::new(|| {
    let table = |command: &str, id| Table::new(&[command.to_owned()], id).unwrap();
    [table("SET k:{{a}} {{b}}", None), table("SET {{a.b}} '{{a.0}} x'", Some("{{c}}"))]
});

type Row = Result<(u64, Vec<Vec<u8>>), InputError>;

fn read(table: &Table, file: &[u8], format: Option<Format>, buffer: usize) -> Vec<Row> {
    let mut reader = match TableReader::new(table, BufReader::with_capacity(buffer, file), format) {
        Ok(reader) => reader,
        Err(error) => return vec![Err(error)],
    };
    let mut rows = Vec::new();
    while let Some(row) = reader.next().transpose() {
        let is_last = row.as_ref().is_err_and(|error| error.reach != Reach::Line);
        rows.push(
            row.map(|row| (row.line, row.commands().flatten().map(<[u8]>::to_vec).collect())),
        );
        if is_last {
            break;
        }
    }
    rows
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let [choice, file @ ..] = data else { return };
    let formats = [None, Some(Format::Csv), Some(Format::Tsv), Some(Format::Jsonl)];
    let (format, table) = (formats[usize::from(choice % 4)], &TABLES[usize::from(choice / 4 % 2)]);
    let rows = read(table, file, format, file.len() + 1);
    assert_eq!(read(table, file, format, usize::from(choice / 8) + 1), rows);

    let lines = rows.iter().map(|row| row.as_ref().map_or_else(|error| error.line, |row| row.0));
    assert!(lines.is_sorted_by(|one, next| one < next));
    for (_, arguments) in rows.into_iter().flatten() {
        assert!(arguments.len() == 3 && arguments[0] == b"SET");
        assert!(!arguments[1].is_empty());
    }
});
