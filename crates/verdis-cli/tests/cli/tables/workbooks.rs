//! `.xlsx` files, whose dates and numbers must arrive as they were entered.

use std::io::{Cursor, Write};

use zip::write::SimpleFileOptions;

use crate::support::direct;

/// Style 1 is a date, 2 a date with a time, 3 a time, 4 a duration, 5 a postcode and 6 a percentage.
/// 7 and 8 are account numbers, and 9 is a price.
const STYLES: &str = r#"<styleSheet><numFmts><numFmt numFmtId="164" formatCode="00000"/><numFmt numFmtId="165" formatCode="[&lt;=99999][$-409]#00000_);00000\-0000"/><numFmt numFmtId="166" formatCode="&quot;AC&quot;00\-000"/><numFmt numFmtId="167" formatCode="&quot;$&quot;0.00"/></numFmts><cellXfs><xf numFmtId="0"/><xf numFmtId="14"/><xf numFmtId="22"/><xf numFmtId="21"/><xf numFmtId="46"/><xf numFmtId="164"/><xf numFmtId="9"/><xf numFmtId="165"/><xf numFmtId="166"/><xf numFmtId="167"/></cellXfs></styleSheet>"#;
const RELATION: &str = "http://schemas.openxmlformats.org/officeDocument/2006/relationships";

fn archive(parts: &[(String, String)]) -> Vec<u8> {
    let mut zip = zip::ZipWriter::new(Cursor::new(Vec::new()));
    for (name, text) in parts {
        zip.start_file(name, SimpleFileOptions::default()).unwrap();
        zip.write_all(text.as_bytes()).unwrap();
    }
    zip.finish().unwrap().into_inner()
}

/// Each sheet is its name and its rows.
fn workbook(sheets: &[(&str, &str)], properties: &str) -> Vec<u8> {
    let (mut parts, mut names, mut links) = (Vec::new(), String::new(), String::new());
    for (id, (name, rows)) in (1..).zip(sheets) {
        names += &format!(r#"<sheet name="{name}" sheetId="{id}" r:id="r{id}"/>"#);
        links += &format!(
            r#"<Relationship Id="r{id}" Type="{RELATION}/worksheet" Target="worksheets/{id}.xml"/>"#
        );
        let sheet = format!("<worksheet><sheetData>{rows}</sheetData></worksheet>");
        parts.push((format!("xl/worksheets/{id}.xml"), sheet));
    }
    let root = format!(
        r#"<Relationships><Relationship Id="r" Type="{RELATION}/officeDocument" Target="xl/workbook.xml"/></Relationships>"#
    );
    let book = format!(
        r#"<workbook xmlns:r="{RELATION}">{properties}<sheets>{names}</sheets></workbook>"#
    );
    parts.extend([
        ("_rels/.rels".into(), root),
        ("xl/workbook.xml".into(), book),
        ("xl/_rels/workbook.xml.rels".into(), format!("<Relationships>{links}</Relationships>")),
        ("xl/styles.xml".into(), STYLES.into()),
    ]);
    archive(&parts)
}

fn text(text: &str) -> String {
    format!(r#"<c t="inlineStr"><is><t xml:space="preserve">{text}</t></is></c>"#)
}

fn number(style: u8, value: &str) -> String {
    format!(r#"<c s="{style}"><v>{value}</v></c>"#)
}

/// The columns `k` and `v`, with a row for each of these cells.
fn sheet(cells: &[String]) -> String {
    let row = |(n, cell)| format!("<row>{}{cell}</row>", text(&format!("k{n}")));
    let rows: String = cells.iter().enumerate().map(row).collect();
    format!("<row>{}{}</row>{rows}", text("k"), text("v"))
}

#[test]
fn dates_and_numbers_do_not_change_on_the_way() {
    let (server, desk) = direct();
    let (cells, expected): (Vec<_>, Vec<_>) = [
        (text("007"), "007"),
        (text(" a,\"b\"\né"), " a,\"b\"\né"),
        (String::new(), ""),
        (number(0, "250"), "250"),
        (number(0, "1.1000000000000001"), "1.1"),
        (number(0, "1.23456789012E+11"), "123456789012"),
        (number(0, "9007199254740991"), "9007199254740991"),
        (number(0, "-1E-7"), "-0.0000001"),
        (number(1, "46083"), "2026-03-02"),
        (number(2, "46083"), "2026-03-02T00:00:00"),
        (number(1, "46083.604166666664"), "2026-03-02T14:30:00"),
        (number(3, "0.5"), "12:00:00"),
        (number(4, "1.5"), "36:00:00"),
        (number(5, "501"), "00501"),
        (number(6, "0.15"), "0.15"),
        (number(7, "501"), "00501"),
        (number(7, "5011234"), "00501-1234"),
        (number(8, "501"), "AC00-501"),
        (number(8, "1234567"), "AC1234-567"),
        (number(9, "12"), "12"),
        (number(0, "0.30000000000000004"), "0.30000000000000004"),
        ("<c><f>-9.45*100</f><v>-944.99999999999989</v></c>".into(), "-945"),
        (r#"<c t="b"><v>1</v></c>"#.into(), "TRUE"),
        ("<c><f>1+1</f><v>2</v></c>".into(), "2"),
        (r#"<c t="str"><f>""</f><v></v></c>"#.into(), ""),
    ]
    .into_iter()
    .unzip();
    desk.write("f.xlsx", workbook(&[("Data", &sheet(&cells)), ("Unused", "")], ""));
    desk.run("run f.xlsx --command 'RPUSH l {{v}}'", 0);
    assert_eq!(server.query::<Vec<String>>("LRANGE l 0 -1"), expected);

    desk.write(
        "f.xlsx",
        workbook(&[("Mac", &sheet(&[number(1, "44621")]))], r#"<workbookPr date1904="1"/>"#),
    );
    desk.run("run f.xlsx --command 'RPUSH mac {{2}}' --no-header", 0);
    assert_eq!(server.query::<Vec<String>>("LRANGE mac 0 -1"), ["v", "2026-03-02"]);
}

#[test]
fn a_cell_without_a_true_value_makes_its_row_bad() {
    let (server, desk) = direct();
    let cells = [
        text("two\nlines"),
        r#"<c t="e"><v>#DIV/0!</v></c>"#.into(),
        number(0, "12345678901234567890"),
        number(1, "60"),
        "<c><f>1+1</f></c>".into(),
    ];
    desk.write("f.xlsx", workbook(&[("Data", &sheet(&cells))], ""));
    let line = "run f.xlsx --command 'SET {{k}} {{v}}'";
    desk.run(&format!("{line} --failed-out o.xlsx"), 2).says("ends in .csv");
    desk.run(&format!("{line} --skip-bad-lines --failed-out o.csv"), 1)
        .says("f.xlsx:3: `v` holds a spreadsheet's error")
        .says("f.xlsx:4: `v` is a number with more digits")
        .says("f.xlsx:5: `v` is shown as a date")
        .says("f.xlsx:6: `v` is a formula without a result");
    assert_eq!(server.query::<Vec<String>>("KEYS *"), ["k0"]);
    assert!(desk.read("o.csv").contains("k1,#DIV/0!"));
    assert_eq!(desk.read("o.csv").lines().count(), 5);

    let placeholder = sheet(&["<c><f>1+1</f><v>0</v></c>".into()]);
    desk.write("f.xlsx", workbook(&[("Data", &placeholder)], r#"<calcPr fullCalcOnLoad="1"/>"#));
    desk.run(line, 2).says("f.xlsx:2: `v` is a formula without a result");
}

#[test]
fn several_sheets_need_a_choice_and_a_job_keeps_to_its_own() {
    let (server, desk) = direct();
    let [may, june] = ["1", "10"].map(|amount| sheet(&[number(0, amount)]));
    desk.write("f.xlsx", workbook(&[("May", &may), ("June", &june)], ""));
    let line = "run f.xlsx --command 'INCRBY {{k}} {{v}}' --job j --once";
    desk.run(line, 2).says("choose one of `May`, `June` with --sheet");
    desk.run(&format!("{line} --sheet July"), 2).says("no sheet `July`");
    desk.run(&format!("{line} --sheet june"), 0);
    desk.run(&format!("{line} --sheet May"), 2);
    // Saving a workbook changes its bytes, and not the job.
    desk.write("f.xlsx", workbook(&[("June", &june)], ""));
    desk.run(&format!("{line} --state other.db"), 0);
    assert_eq!(server.number("k0"), 10);
}

#[test]
fn an_archive_that_is_damaged_or_unpacks_too_far_is_refused() {
    let (server, desk) = direct();
    let whole = workbook(&[("Data", &sheet(&[text("x")]))], "");
    let far = r#"<row r="4000000000"><c r="A4000000000"><v>1</v></c></row>"#;
    for (file, cause) in [
        (whole[..whole.len() / 2].to_vec(), "a damaged one"),
        (archive(&[("f.csv".into(), "k,v\n".into())]), "no .xlsx workbook"),
        (workbook(&[("Data", far)], ""), "a damaged one"),
        (archive(&[("xl/sharedStrings.xml".into(), " ".repeat(257 << 20))]), "more than 256 MiB"),
    ] {
        desk.write("f.xlsx", file);
        desk.run("run f.xlsx --command 'SET {{k}} {{v}}'", 2).says(cause);
    }
    assert_eq!(server.query::<i64>("DBSIZE"), 0);
}
