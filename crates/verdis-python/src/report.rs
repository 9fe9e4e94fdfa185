//! Reports and errors as plain data, which can cross threads and becomes dicts in Python.

use std::time::SystemTime;

use pyo3::prelude::*;
use verdis::doctor::Finding;
use verdis::{AuditRecord, Cause, Error, Redactor, Report, Verdict, internal};

#[derive(IntoPyObject)]
pub struct ReportData {
    id: String,
    operations: Vec<OperationData>,
}

#[derive(IntoPyObject)]
struct OperationData {
    verdict: &'static str,
    frame: Option<Vec<u8>>,
    error: Option<ErrorData>,
    cause: Option<&'static str>,
    effects_possible: bool,
    is_duplicate: bool,
    op_id: Option<String>,
    command: String,
    key_id: Option<String>,
}

#[derive(IntoPyObject)]
pub struct ErrorData {
    message: String,
    cause: &'static str,
    code: Option<String>,
    server_message: Option<String>,
    verdict: Option<&'static str>,
}

#[derive(IntoPyObject)]
pub struct WriterData {
    key: Vec<u8>,
    actor: String,
    op_id: Option<String>,
    command: String,
    time: SystemTime,
}

pub fn of_report(report: &Report, redactor: &Redactor) -> ReportData {
    let operations = report.iter().map(|op| OperationData {
        verdict: op.verdict().as_str(),
        frame: op.reply().map(|reply| internal::raw(reply).to_vec()),
        error: op.to_error().as_ref().map(of_error),
        cause: op.cause().map(Cause::as_str),
        effects_possible: op.effects_possible(),
        is_duplicate: op.is_duplicate(),
        op_id: op.op_id().map(str::to_owned),
        command: redactor.command(&op.arguments()),
        key_id: redactor.key(&op.arguments()).map(|key| redactor.key_id(key)),
    });
    ReportData { id: report.id(), operations: operations.collect() }
}

pub fn of_error(error: &Error) -> ErrorData {
    ErrorData {
        message: error.to_string(),
        cause: error.cause().as_str(),
        code: error.code().map(str::to_owned),
        server_message: error.server_message().map(str::to_owned),
        verdict: error.verdict().map(Verdict::as_str),
    }
}

pub fn of_writer(record: &AuditRecord) -> WriterData {
    WriterData {
        key: record.key().to_vec(),
        actor: record.actor().to_owned(),
        op_id: record.op_id().map(str::to_owned),
        command: record.command().to_owned(),
        time: record.time(),
    }
}

#[derive(IntoPyObject)]
pub struct FindingData {
    server: String,
    check: &'static str,
    status: &'static str,
    affects: Vec<&'static str>,
    message: String,
    fix: Option<String>,
}

pub fn of_finding(finding: &Finding) -> FindingData {
    FindingData {
        server: finding.server().to_owned(),
        check: finding.check().as_str(),
        status: finding.status().as_str(),
        affects: finding.affects().iter().map(|feature| feature.as_str()).collect(),
        message: finding.message().to_owned(),
        fix: finding.fix().map(str::to_owned),
    }
}
