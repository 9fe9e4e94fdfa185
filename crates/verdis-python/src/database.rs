//! Hands the library's SQL for checkpoints and tallies to `verdis._database`, which runs it.

use pyo3::prelude::*;
use verdis::internal::sql::{self, Database, Parameter, Recorder, Tables, Write};

use crate::setting;

#[derive(IntoPyObject)]
pub enum ParameterData {
    Text(String),
    Integer(i64),
    Texts(Vec<String>),
}

/// A statement, its values, and the error if it changes no row.
pub type WriteData = (&'static str, Vec<ParameterData>, Option<String>);

pub fn of_writes(writes: Vec<Write>) -> Vec<WriteData> {
    let of_value = |value| match value {
        Parameter::Text(text) => ParameterData::Text(text),
        Parameter::Integer(number) => ParameterData::Integer(number),
        Parameter::Texts(texts) => ParameterData::Texts(texts),
    };
    let of_write = |write: Write| {
        let values = write.values.into_iter().map(of_value).collect();
        (write.sql, values, write.if_unchanged.map(|error| error.to_string()))
    };
    writes.into_iter().map(of_write).collect()
}

fn database(is_sqlite: bool) -> Database {
    if is_sqlite { Database::Sqlite } else { Database::Postgres }
}

/// `None` if the plan has no database.
pub fn recorder(plan: &Bound<'_, PyAny>) -> PyResult<Option<Recorder>> {
    let kind = setting!(plan, "database" as Option<String>);
    Ok(kind.map(|kind| Recorder::new(database(kind == "sqlite"))))
}

/// The query that finds the tables of a job or a group, and the statements that create them.
#[pyfunction]
fn sql_tables(is_sqlite: bool, is_group: bool) -> (String, Vec<String>) {
    let tables = if is_group { Tables::Tallies } else { Tables::Checkpoints };
    (tables.exist(database(is_sqlite)), tables.create(database(is_sqlite)))
}

pub fn add_to(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("TAKE_OVER", sql::TAKE_OVER)?;
    module.add("LOAD_CHECKPOINT", sql::LOAD_CHECKPOINT)?;
    module.add("ADD_KEY", sql::ADD_KEY)?;
    module.add("LOCK_TALLY", sql::LOCK_TALLY)?;
    module.add("LOAD_TALLY", sql::LOAD_TALLY)?;
    module.add_function(wrap_pyfunction!(sql_tables, module)?)
}
