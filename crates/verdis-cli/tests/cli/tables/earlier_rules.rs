//! Tables that were stopped half-way by a release which left out empty cells, sent wrong numbers and took
//! `1,2` for a header. `fixtures/earlier-rules` has the files, and in `server.jsonl` the server's keys.

use crate::stored::restored;

#[test]
fn a_table_finishes_under_the_rules_that_it_was_begun_with() {
    for state in ["state.db", "new.db"] {
        let (server, desk) = restored("earlier-rules");
        for _ in 0..2 {
            for (line, code) in [
                ("rows.csv --command 'INCRBY a {{n}}' --job a", 1),
                (
                    "rows.csv --command 'INCRBY b {{n}}' --command 'RPUSH notes {{note}}' --job b --skip-bad-lines",
                    1,
                ),
                ("rows.csv --command 'INCRBY c {{n}}' --id '{{ref}}'", 1),
                ("numbered.csv --command 'INCRBY d {{2}}' --job d", 1),
            ] {
                desk.run(&format!("run {line} --once --state {state}"), code);
            }
            assert_eq!(
                ["a", "b", "c", "d"].map(|key| server.number(key)),
                [1111, 1011, 1111, 1111]
            );
        }
        desk.run("run rows.csv --command 'INCRBY a {{n}}' --job new --once", 2).says("1 bad line");
    }
}
