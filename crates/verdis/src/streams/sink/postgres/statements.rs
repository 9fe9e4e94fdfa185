//! Turns `:name` into PostgreSQL's `$1`, and checks the statements on the server.

use tokio_postgres::Transaction;
use tokio_postgres::types::Type;

use super::plain;
use crate::streams::entry::SinkError;
use crate::streams::entry::path::MILLIS;
use crate::streams::sink::sql::Dialect::Postgres;
use crate::streams::sink::sql::{self, Statements};

const DATA_CHANGES: [&str; 7] = ["insert", "update", "delete", "merge", "call", "select", "with"];

/// Returns the statement and the name of each parameter. Every use gets its own number, so that one
/// field can go to columns of different types.
fn number(statement: &str) -> (String, Vec<String>) {
    let mut names = Vec::new();
    let text = Postgres.rename(statement, |name| {
        names.push(name.to_owned());
        format!("${}", names.len())
    });
    (text, names)
}

pub(super) fn number_all(text: &str) -> Statements {
    let mut statements = Statements::default();
    for (text, names) in Postgres.split(text).into_iter().map(number) {
        statements.push(text, names);
    }
    statements
}

/// Release 0.1 knew a statement by its numbered text, and its jobs must still resume.
pub(super) fn identity(text: &str) -> String {
    let (numbered, names) = number(text);
    let is_of_old_kind =
        Postgres.split(text).len() <= 1 && !names.iter().any(|name| name.contains('.'));
    if is_of_old_kind { numbered.trim() } else { text.trim() }.to_owned()
}

/// The types of each statement's parameters.
pub(super) async fn infer_types(
    transaction: &Transaction<'_>,
    statements: &Statements,
) -> Result<Vec<Vec<Type>>, SinkError> {
    let Statements { list, names, .. } = statements;
    if list.is_empty() {
        return Err(SinkError::new("the statement cannot be used: it is empty"));
    }
    let mut all = Vec::new();
    for (index, (text, parameters)) in list.iter().enumerate() {
        let which = sql::which(index, list.len());
        let mut types = transaction.prepare(text).await.map_err(plain)?.params().to_vec();
        if types.len() != parameters.len() || !Postgres.starts_with_any(text, &DATA_CHANGES) {
            let mut message = format!(
                "{which} must be an INSERT, UPDATE, DELETE, MERGE, CALL, SELECT or WITH, with each parameter written as :name"
            );
            if Postgres.starts_with_any(text, &sql::TRANSACTION_VERBS) {
                message = format!("{message}; {}", sql::IN_A_TRANSACTION);
            }
            return Err(SinkError::new(message));
        }
        // In `:_ms / 1000` the server infers a type that is too small for any time since 1970.
        let too_small = (types.iter_mut().zip(&names[parameters.clone()]))
            .filter(|(kind, name)| **kind == Type::INT4 && *name == MILLIS);
        too_small.for_each(|(kind, _)| *kind = Type::INT8);
        all.push(types);
    }
    Ok(all)
}
