//! Bad rows are one class: all are found before sending, all go to `--failed-out`, and one run mends them.

use testkit::Server;

use super::{CREDIT, credits};
use crate::support::{direct, lines};

const LOGGED: &str =
    "--command 'RPUSH log {{ref}}' --command 'INCRBY {{user}} {{amount}}' --id '{{ref}}' --once";
/// Each takes the place of the row of its number.
const WRONG: [(usize, &str); 12] = [
    (3, "r3,u3,\"1,000\""),
    (100, "r100,u100,1E+05"),
    (101, "r101,u101,#REF!"),
    (999, "r999,u999,1.50"),
    (1024, "r1024,u1024,+1"),
    (1500, "r1500,u1500,"),
    (1501, "r1501,,1"),
    (1600, "r1600,u1600"),
    (1700, "r1700,u1700,1,000"),
    (1800, "r1800,\"u1800\"x,1"),
    (1900, "r1900,1.23E+11,1"),
    (1999, "r1999,u1999 ,1"),
];

fn with_wrong_rows() -> String {
    let row = |n: usize| match WRONG.iter().find(|(number, _)| *number == n) {
        Some((_, row)) => (*row).to_owned(),
        None => format!("r{n},u{n},1"),
    };
    "ref,user,amount\n".to_owned() + &lines(2000, row)
}

#[track_caller]
fn assert_all_once(server: &Server) {
    let keys: String = (0..2000).map(|n| format!(" u{n}")).collect();
    assert_eq!(server.query::<Vec<Option<i64>>>(&format!("MGET{keys}")), [Some(1); 2000]);
    assert_eq!(server.query::<i64>("LLEN log"), 2000);
}

fn ids_of(failed: &str) -> Vec<usize> {
    let id = |row: &str| row.split(',').next().unwrap().trim_matches('"')[1..].parse().unwrap();
    failed.lines().skip(1).map(id).collect()
}

#[test]
fn all_bad_rows_are_written_out_before_anything_is_sent() {
    for flags in ["", "--job j"] {
        let (server, desk) = direct();
        desk.write("f.csv", with_wrong_rows());
        for check in ["--check", ""] {
            desk.write("o.csv", "");
            desk.run(&format!("run f.csv {LOGGED} {flags} {check} --failed-out o.csv"), 2)
                .says("has 12 bad lines")
                .says("the others have not been sent either");
            assert_eq!(ids_of(&desk.read("o.csv")), WRONG.map(|(number, _)| number));
        }
        assert_eq!(server.query::<i64>("DBSIZE"), 0);
        desk.write("f.csv", credits(0..2000));
        desk.run(&format!("run f.csv {LOGGED} {flags}"), 0);
        assert_all_once(&server);
    }
}

#[test]
fn skipped_rows_apply_in_no_part_and_one_run_of_the_mended_rows_finishes() {
    for (first, second) in [("", ""), ("--job a", "--job b")] {
        let (server, desk) = direct();
        desk.write("f.csv", with_wrong_rows());
        desk.run(&format!("run f.csv {LOGGED} {first} --skip-bad-lines --failed-out o.csv"), 1)
            .says("o.csv has the skipped rows");
        assert_eq!(server.query::<i64>("LLEN log"), 1988);
        // A row that nobody has mended is as bad as it was.
        desk.run(&format!("run o.csv {LOGGED} {second}"), 2).says("has 12 bad lines");
        let ids = ids_of(&desk.read("o.csv"));
        let mended = lines(ids.len(), |n| format!("r{0},u{0},1", ids[n]));
        desk.write("o.csv", format!("ref,user,amount\n{mended}"));
        desk.run(&format!("run o.csv {LOGGED} {second}"), 0);
        assert_all_once(&server);
    }
}

#[test]
fn a_row_with_a_wrong_number_still_claims_its_id() {
    let (server, desk) = direct();
    desk.write("f.csv", "ref,user,amount\nr1,ann,x\nr1,bob,1\nr2,cy,1\n");
    desk.run(&format!("run f.csv {CREDIT} --once"), 2).says("has 2 bad lines");
    desk.run(&format!("run f.csv {CREDIT} --once --lines 4"), 0);
    assert_eq!((server.number("bob"), server.number("cy")), (0, 1));
}

#[test]
fn what_cannot_be_cut_into_rows_is_written_out_whole() {
    let (server, desk) = direct();
    let flags = "--command 'INCRBY {{user}} {{n}}' --skip-bad-lines --failed-out o";
    for (file, rest) in [
        ("user,n\na,1\n\"b,1\nc,1\n", "user,n\n\"b,1\nc,1\n"),
        ("user,n,note\na,1,\nb,1,000,\n", "user,n,note\nb,1,000,,verdis: too many cells\n"),
        ("{\"user\":\"a\",\"n\":1}\nnone\n{\n\"n\":1}\n", "none\n{\n\"n\":1}\n"),
        (r#"[{"user":"a","n":1},7,{"user":"c","#, "[\n7,\n{\"user\":\"c\",\n"),
    ] {
        server.run("FLUSHDB");
        desk.write("f", file);
        desk.run(&format!("run f {flags}"), 1);
        assert_eq!(desk.read("o"), rest);
        assert_eq!((server.number("a"), server.query("DBSIZE")), (1, 1));
    }
}

#[test]
fn a_row_of_totals_is_bad_and_a_row_that_only_has_its_label_is_not() {
    let (server, desk) = direct();
    let line = "run f.csv --command 'INCRBY {{user}} {{n}}'";
    for (rows, flags) in [
        (",Total,30\nc,cy,1", ""),
        ("c,Summe,30", ""),
        ("Total,2,30", ""),
        ("Total,2,30", "--id '{{ref}}'"),
    ] {
        desk.write("f.csv", format!("ref,user,n\na,ann,10\nb,bob,20\n{rows}\n"));
        desk.run(&format!("{line} {flags}"), 2).says("f.csv:4: reads as a row of totals");
    }
    assert_eq!(server.query::<i64>("DBSIZE"), 0);
    desk.run(&format!("{line} --skip-bad-lines"), 1);
    assert_eq!(["ann", "bob", "2"].map(|key| server.number(key)), [10, 20, 0]);

    desk.write("f.csv", "user,n\nann,x\nTotal,1\n");
    desk.run(&format!("{line} --skip-bad-lines --failed-out o.csv"), 1);
    desk.run(&format!("{} --skip-bad-lines", line.replace("f.csv", "o.csv")), 1);
    assert_eq!(server.number("Total"), 0);

    desk.write("f.csv", "kind,user,n\nTotal,dee,2\nx,Total,1\nTotal,eve,3\n");
    desk.run(line, 0);
    assert_eq!(["dee", "Total", "eve"].map(|key| server.number(key)), [2, 1, 3]);
}

#[test]
fn errors_and_thousands_from_a_spreadsheet_in_another_language_are_bad() {
    let (server, desk) = direct();
    let line = "run f.csv --command 'INCRBYFLOAT {{user}} {{n}}'";
    desk.write("f.csv", "user;n\n#NV;5\nann;1.250\nbob;7\n");
    desk.run(line, 2).says("f.csv:2: `user` is #NV").says("f.csv:3: in a file with semicolons");
    for file in ["user;n\nann;1.250\nbob;0.5\n", "user,n\nann,1.250\n"] {
        desk.write("f.csv", file);
        desk.run(line, 0);
    }
    assert_eq!(server.query::<String>("GET ann"), "2.5");
}
