use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::spreadsheet::rewritten;
use super::{RepeatedIds, Table, TableReader};
use crate::input::{BadLines, Reach};

/// Each row as its line and its two values, or else its error.
fn read(file: impl AsRef<[u8]>) -> Vec<String> {
    let table = Table::new(&["RPUSH list {{a}} {{b}}".to_owned()], None).unwrap();
    let mut reader = match TableReader::new(&table, file.as_ref(), None) {
        Ok(reader) => reader,
        Err(error) => return vec![format!("{}! {}", error.line, error.message)],
    };
    let mut rows = Vec::new();
    loop {
        match reader.next() {
            Ok(None) => return rows,
            Ok(Some(row)) => {
                let values = row.commands().flatten().skip(2).map(String::from_utf8_lossy);
                rows.push(format!("{}: {}", row.line, Vec::from_iter(values).join("|")));
            }
            Err(error) => {
                rows.push(format!("{}! {}", error.line, error.message));
                if error.reach != Reach::Line {
                    return rows;
                }
            }
        }
    }
}

proptest! {
    #![proptest_config(Config { cases: 512, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn every_way_of_saving_gives_the_same_values_and_true_lines(
        rows in proptest::collection::vec(["[ ,;\t\"'\né0=]{0,4}x[ \"\n]{0,2}"; 2], 1..6),
        separator in proptest::sample::select(&[",", ";", "\t", "|"][..]),
        line_end in proptest::sample::select(&["\n", "\r\n", "\r", "\n\n"][..]),
        start in proptest::sample::select(&["", "\u{feff}", "sep=;\n", "Title, with \"quotes\n\n"][..]),
    ) {
        let (mut file, mut expected) = (format!("{start}B{separator}other{separator} a"), Vec::new());
        for [a, b] in &rows {
            file += line_end;
            let line = file.replace("\r\n", "\n").split(['\r', '\n']).count();
            let [quoted_a, quoted_b] = [a, b].map(|value| value.replace('"', "\"\""));
            file += &format!("\"{quoted_b}\"{separator}{separator}\"{quoted_a}\"");
            expected.push(format!("{line}: {a}|{b}"));
        }
        prop_assert_eq!(read(file), expected);
    }
}

#[test]
fn what_could_be_misread_is_named_with_its_line() {
    let files: [(&[u8], _); 12] = [
        (b"a,b,note\n1,1,000,\n2,2,\n", "2! the row has more cells"),
        (b"a,b\n\"1\"x,2\n", "2! a quoted cell must end"),
        (b"a,b\n1,\"2\n3,4\n", "2! a quoted cell must end"),
        (b"a, b\n1, 2\n", "2! `b` starts with a space"),
        (b"a,b\n1,caf\xe9\n", "2! `b` is not UTF-8"),
        (b"a,b\nb,a\n1,2\n", "2! this row reads as a header"),
        (b"1,2\n3,4\n", "1! no header has the column `a`, `b`"),
        (b"\xff\xfea\0,\0b\0", "1! the file is UTF-16"),
        (br#"{"a": 1, "b": 2, "b": 3}"#, "1! `b` is repeated"),
        (br#"{"a": 1}"#, "1! `b` is missing"),
        (b"{\n\"a\": 1, \"b\": 2\n}", "1! the JSON goes on"),
        (br#"[{"a": 1, "b": 2}"#, "1! the array is never closed"),
    ];
    for (file, start) in files {
        assert!(read(file)[0].starts_with(start), "{:?} for {start}", read(file));
    }
    assert_eq!(read("a,b\n1,2,\n3,4,\n"), ["2: 1|2", "3: 3|4"]);
}

#[test]
fn the_traces_of_a_spreadsheet_are_told_from_ordinary_keys() {
    for text in
        ["1.23E+11", "1,23E+11", "1E+15", "1.23E11", "#N/A", "#####", "2-Mar", "'007", "=\"007\""]
    {
        assert!(rewritten(text).is_some(), "{text}");
    }
    for text in ["12E11", "007", "2026-03-02", "a+b@example.org", "#1", "MAR-1", "O'Brien", "-5"] {
        assert_eq!(rewritten(text), None, "{text}");
    }
}

#[test]
fn a_repeated_id_is_found_after_its_pile_has_gone_to_disk() {
    let (mut ids, mut bad) = (RepeatedIds::new(), BadLines::default());
    (1..=200_000_u64).for_each(|line| ids.add(&line.to_le_bytes(), line, line));
    ids.add(&5_u64.to_le_bytes(), 200_001, 0);
    ids.add(&6_u64.to_le_bytes(), 200_002, 6);
    let warning = ids.find(true, &mut bad).unwrap().unwrap();
    assert_eq!((bad.skipped_lines().to_string().as_str(), warning.line), ("5,200001", 200_002));
}
