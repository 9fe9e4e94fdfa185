//! Turns one sheet of an `.xlsx` workbook into CSV that has each row on the line of its number.
//!
//! Line breaks in cells, and the faults of cells, are written as bytes that UTF-8 never has.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Write};

use calamine::{DataRef, ExcelDateTime, Reader, SheetType, SheetVisible, Xlsx};
use csv::ByteRecord;

/// A small archive can unpack to any size, and a short sheet can repeat one long text.
const MAX_UNPACKED_BYTES: u64 = 1 << 30;
/// A part other than a sheet, such as the list of texts, is held in memory.
const MAX_HELD_BYTES: u64 = 256 << 20;
const MAX_ROWS: u32 = 1 << 20;
const MAX_COLUMNS: u32 = 1 << 14;
/// From here on a double skips whole numbers.
const MAX_EXACT: f64 = (1_u64 << 53) as f64;
/// The first day of the year 10000.
const MAX_DAYS: f64 = 2_958_466.0;

const LINE_FEED: u8 = 0xff;
const CARRIAGE_RETURN: u8 = 0xfe;
const ERROR: u8 = 0xfd;
const ROUNDED: u8 = 0xfc;
const NO_DATE: u8 = 0xfb;
const NO_RESULT: u8 = 0xfa;

type Workbook<'a> = Xlsx<BufReader<&'a File>>;
type WorkbookError = Box<dyn std::error::Error>;

/// The sheet of that name, or else the only one that has anything in it.
pub(super) fn to_csv(file: &File, sheet: Option<&str>) -> Result<File, WorkbookError> {
    check_size(file)?;
    let has_results = !awaits_calculation(file)?;
    let mut workbook = Xlsx::new(BufReader::new(file)).map_err(no_workbook)?;
    let sheet = choose(&mut workbook, sheet)?;
    let mut output = BufWriter::new(tempfile::tempfile()?);
    let formulas = odd_formulas(&mut workbook, &sheet, has_results)?;
    write_sheet(&mut workbook, &sheet, &formulas, &mut output)?;
    Ok(output.into_inner()?)
}

fn no_workbook(error: impl std::fmt::Display) -> String {
    format!(
        "it is no .xlsx workbook, or a damaged one ({error}); save the sheet as CSV UTF-8 or as .xlsx, without a password"
    )
}

fn too_large(limit: &str) -> WorkbookError {
    format!("it unpacks to more than {limit}; save the sheet as CSV UTF-8").into()
}

/// An archive can lie about its sizes, so they are measured.
fn check_size(file: &File) -> Result<(), WorkbookError> {
    let mut archive = zip::ZipArchive::new(BufReader::new(file)).map_err(no_workbook)?;
    let mut total = 0;
    let mut held = 0;
    for index in 0..archive.len() {
        let part = archive.by_index(index).map_err(no_workbook)?;
        let name = String::from_utf8_lossy(part.name_raw()).into_owned();
        let is_held = !name.contains("worksheets/") && !name.contains("media/");
        let room = if is_held { MAX_HELD_BYTES - held } else { MAX_UNPACKED_BYTES - total };
        let bytes = io::copy(&mut part.take(room + 1), &mut io::sink()).map_err(no_workbook)?;
        total += bytes;
        held += if is_held { bytes } else { 0 };
        if held > MAX_HELD_BYTES {
            return Err(too_large("256 MiB of texts and styles"));
        } else if total > MAX_UNPACKED_BYTES {
            return Err(too_large("1 GiB"));
        }
    }
    Ok(())
}

/// Some programs store 0 as the result of every formula, and ask the next spreadsheet to calculate them.
fn awaits_calculation(file: &File) -> Result<bool, WorkbookError> {
    let mut archive = zip::ZipArchive::new(BufReader::new(file)).map_err(no_workbook)?;
    let Ok(part) = archive.by_name("xl/workbook.xml") else { return Ok(false) };
    let mut xml = Vec::new();
    part.take(MAX_HELD_BYTES).read_to_end(&mut xml).map_err(no_workbook)?;
    let requests = [r#"fullCalcOnLoad="1""#, r#"fullCalcOnLoad="true""#];
    Ok(requests.iter().any(|text| memchr::memmem::find(&xml, text.as_bytes()).is_some()))
}

fn choose(workbook: &mut Workbook<'_>, wanted: Option<&str>) -> Result<String, WorkbookError> {
    let mut sheets = workbook.sheets_metadata().to_vec();
    sheets.retain(|sheet| sheet.typ == SheetType::WorkSheet);
    let mut names = Vec::new();
    for sheet in sheets {
        if wanted.is_some_and(|name| name.to_lowercase() == sheet.name.to_lowercase()) {
            return Ok(sheet.name);
        } else if wanted.is_some()
            || (sheet.visible == SheetVisible::Visible && has_values(workbook, &sheet.name)?)
        {
            names.push(sheet.name);
        }
    }
    let list = Vec::from_iter(names.iter().take(30).map(|name| format!("`{name:.40}`"))).join(", ");
    Err(match (wanted, &names[..]) {
        (None, [name]) => return Ok(name.clone()),
        (None, []) => "its visible sheets are empty".to_owned(),
        (None, _) => format!("it has several sheets; choose one of {list} with --sheet NAME"),
        (Some(name), _) => format!("it has no sheet `{name}`, but {list}"),
    }
    .into())
}

fn has_values(workbook: &mut Workbook<'_>, sheet: &str) -> Result<bool, WorkbookError> {
    let mut cells = workbook.worksheet_cells_reader(sheet).map_err(no_workbook)?;
    while let Some(cell) = cells.next_cell().map_err(no_workbook)? {
        if *cell.get_value() != DataRef::Empty {
            return Ok(true);
        }
    }
    Ok(false)
}

/// The formulas whose stored result is not what the spreadsheet shows, each with what it does show.
/// Programs that write formulas leave the results to the next spreadsheet, so there may be none.
fn odd_formulas(
    workbook: &mut Workbook<'_>,
    sheet: &str,
    has_results: bool,
) -> Result<HashMap<(u32, u32), Option<f64>>, WorkbookError> {
    let mut cells = workbook.worksheet_cells_reader(sheet).map_err(no_workbook)?;
    let mut found = HashMap::new();
    while let Some(cell) = cells.next_cell_with_formula_metadata().map_err(no_workbook)? {
        if cell.formula.is_none() {
            continue;
        } else if !has_results || cell.value == DataRef::Empty {
            found.insert(cell.pos, None);
        } else if let DataRef::Float(stored) = cell.value
            && stored.fract() != 0.0
            // A spreadsheet shows 15 digits, so -9.45 * 100 is -945 and not -944.9999999999999.
            && let Ok(shown) = format!("{stored:.14e}").parse()
            && shown != stored
        {
            found.insert(cell.pos, Some(shown));
        }
    }
    Ok(found)
}

fn write_sheet(
    workbook: &mut Workbook<'_>,
    sheet: &str,
    formulas: &HashMap<(u32, u32), Option<f64>>,
    output: &mut impl Write,
) -> Result<(), WorkbookError> {
    let mut cells = workbook.worksheet_cells_reader(sheet).map_err(no_workbook)?;
    let mut last = None::<(u32, u32)>;
    let mut written = 0;
    let mut bytes = Vec::new();
    while let Some((cell, style)) = cells.next_cell_with_style_id().map_err(no_workbook)? {
        let place @ (row, column) = cell.get_position();
        let format = cells.styles().get(style).and_then(|style| style.number_format.as_ref());
        let format = format.map_or("", |format| &format.format_code);
        let (fault, text) = match formulas.get(&place) {
            None => text_of(cell.get_value(), format),
            Some(Some(shown)) => text_of(&DataRef::Float(*shown), format),
            Some(None) => (Some(NO_RESULT), "#N/A".to_owned()),
        };
        if text.is_empty() {
            continue;
        } else if last >= Some(place) || row >= MAX_ROWS || column >= MAX_COLUMNS {
            return Err(no_workbook("its cells are out of order").into());
        }
        let (last_row, last_column) = last.replace(place).unwrap_or_default();
        let commas = if row > last_row { column } else { column - last_column };
        bytes.clear();
        bytes.extend(std::iter::repeat_n(b'\n', (row - last_row) as usize));
        bytes.extend(std::iter::repeat_n(b',', commas as usize));
        quote(fault, &text, &mut bytes);
        written += bytes.len() as u64;
        if written > MAX_UNPACKED_BYTES {
            return Err(too_large("1 GiB"));
        }
        output.write_all(&bytes)?;
    }
    Ok(output.write_all(b"\n")?)
}

fn quote(fault: Option<u8>, text: &str, bytes: &mut Vec<u8>) {
    bytes.push(b'"');
    bytes.extend(fault);
    for byte in text.bytes() {
        match byte {
            b'"' => bytes.extend_from_slice(b"\"\""),
            b'\n' => bytes.push(LINE_FEED),
            b'\r' => bytes.push(CARRIAGE_RETURN),
            _ => bytes.push(byte),
        }
    }
    bytes.push(b'"');
}

/// A cell's fault, if it has one, and its text. `format` is the code that says how it is shown.
fn text_of(value: &DataRef<'_>, format: &str) -> (Option<u8>, String) {
    match value {
        DataRef::Empty => (None, String::new()),
        DataRef::String(text) | DataRef::DateTimeIso(text) | DataRef::DurationIso(text) => {
            (None, text.clone())
        }
        DataRef::SharedString(text) => (None, (*text).to_owned()),
        DataRef::Bool(value) => (None, if *value { "TRUE" } else { "FALSE" }.to_owned()),
        DataRef::Int(number) => (None, number.to_string()),
        DataRef::Float(number) if number.abs() < MAX_EXACT => {
            // Adding 0 turns -0 into 0.
            (None, padded(*number, format).unwrap_or_else(|| (number + 0.0).to_string()))
        }
        DataRef::Float(number) => (Some(ROUNDED), format!("{number:E}").replace('E', "E+")),
        DataRef::DateTime(time) => match time_of(time, format) {
            Some(text) => (None, text),
            None => (Some(NO_DATE), "#NUM!".to_owned()),
        },
        DataRef::Error(error) => (Some(ERROR), error.to_string()),
    }
}

/// A whole number as it is shown by a format of zeros and text, such as `00000` or `"AC"000-000`.
/// That is how a sheet keeps the zeros of a postcode or an account. `None` for any other format.
fn padded(number: f64, format: &str) -> Option<String> {
    if number.fract() != 0.0 || number < 0.0 || !format.contains("00") {
        return None;
    }
    // `None` stands for a digit.
    let mut parts = Vec::new();
    let mut letters = format.chars().take(255);
    while let Some(letter) = letters.next() {
        match letter {
            '0' => parts.push(None),
            '#' if parts.iter().all(Option::is_some) => {}
            ';' => break,
            '"' => parts.extend(letters.by_ref().take_while(|it| *it != '"').map(Some)),
            '\\' => parts.push(Some(letters.next()?)),
            '-' | ' ' | '(' | ')' => parts.push(Some(letter)),
            '_' => _ = letters.next(),
            '[' => {
                // A colour or a locale shows nothing. A condition chooses between this format and the next.
                let code = String::from_iter(letters.by_ref().take_while(|it| *it != ']'));
                if let Some(most) = code.strip_prefix("<=") {
                    if number > most.parse().ok()? {
                        letters.find(|it| *it == ';')?;
                    }
                } else if code.starts_with(['<', '>', '=']) {
                    return None;
                }
            }
            _ => return None,
        }
    }
    let width = parts.iter().filter(|part| part.is_none()).count();
    let digits = format!("{:0width$}", number.abs());
    let (overflow, rest) = digits.split_at(digits.len() - width);
    let mut rest = rest.chars();
    let first = parts.iter().position(Option::is_none)?;
    let mut text = String::from_iter(parts.iter().filter_map(|part| part.or_else(|| rest.next())));
    text.insert_str(text.char_indices().nth(first)?.0, overflow);
    Some(text.trim().to_owned())
}

/// As ISO 8601 writes it, so that the result depends on no locale or time zone.
fn time_of(time: &ExcelDateTime, format: &str) -> Option<String> {
    let days = Some(time.as_f64()).filter(|days| days.abs() < MAX_DAYS)?;
    let clock = |millis: u64| {
        let hours = millis / 3_600_000;
        let minutes = millis / 60_000 % 60;
        let seconds = millis / 1000 % 60;
        let fraction =
            Some(millis % 1000).filter(|part| *part > 0).map(|part| format!(".{part:03}"));
        format!("{hours:02}:{minutes:02}:{seconds:02}{}", fraction.unwrap_or_default())
    };
    // A prefix such as [$-x-sysdate] names a locale.
    let format = format.rsplit(']').next().unwrap_or_default().to_ascii_lowercase();
    if time.is_duration() || ((0.0..1.0).contains(&days) && !format.contains(['y', 'd'])) {
        let sign = if days < 0.0 { "-" } else { "" };
        return Some(format!("{sign}{}", clock((days.abs() * 86_400_000.0).round() as u64)));
    }
    let (year, month, day, hour, minute, second, milli) = time.to_ymd_hms_milli();
    // Day 0 and 29 February 1900 exist only in spreadsheets.
    let date = jiff::civil::Date::new(year as i16, month as i8, day as i8).ok();
    let date = date.filter(|date| days >= 0.0 && date.year() >= 1900)?;
    let seconds = (u64::from(hour) * 60 + u64::from(minute)) * 60 + u64::from(second);
    Some(match seconds * 1000 + u64::from(milli) {
        0 if !format.contains(':') => date.to_string(),
        millis => format!("{date}T{}", clock(millis)),
    })
}

/// Puts the line breaks back into the cells.
pub(crate) fn restore_cells(cells: &mut ByteRecord) {
    if memchr::memchr2(LINE_FEED, CARRIAGE_RETURN, cells.as_slice()).is_some() {
        *cells = cells.iter().map(|cell| Vec::from_iter(cell.iter().map(line_break))).collect();
    }
}

/// As plain CSV.
pub(crate) fn restore(line: &[u8]) -> Vec<u8> {
    line.iter().map(line_break).filter(|byte| *byte < NO_RESULT).collect()
}

fn line_break(byte: &u8) -> u8 {
    match *byte {
        LINE_FEED => b'\n',
        CARRIAGE_RETURN => b'\r',
        other => other,
    }
}

/// Why a cell has no value that could be sent.
pub(crate) fn fault(cell: &[u8]) -> Option<&'static str> {
    Some(match *cell.first()? {
        ERROR => "holds a spreadsheet's error, such as #N/A",
        ROUNDED => "is a number with more digits than a spreadsheet keeps; enter it as text",
        NO_DATE => "is shown as a date, and no such date exists",
        NO_RESULT => {
            "is a formula without a result; open the workbook in a spreadsheet, and save it"
        }
        _ => return None,
    })
}

pub(crate) fn without_fault(cell: &[u8], is_sheet: bool) -> &[u8] {
    &cell[usize::from(is_sheet && fault(cell).is_some())..]
}
