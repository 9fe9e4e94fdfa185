//! Tables of what was heard of a unit, and the verdicts that must follow.

use bytes::Bytes;

use super::{Batch, DeliveryReader, Ending, Judge, Ledger, Ops, Report};
use crate::connection::Delivery;
use crate::receipt::ReceiptAnswer;
use crate::verdict::{Cause, Verdict};

/// Commands are separated by `;`. Several make a group.
fn batch_of(commands: &str) -> Batch {
    let mut batch = Batch::new();
    for command in commands.split("; ") {
        batch.push_arguments(command.split(' ').collect::<Vec<_>>());
    }
    if batch.len() > 1 {
        batch.group_from(0);
    }
    batch
}

/// `replies` has `|` for each line end, and `sent` commands have left.
fn delivery(replies: &str, sent: usize) -> Delivery {
    let bytes = Bytes::from(replies.replace('|', "\r\n"));
    Delivery { bytes, sent, pushes: Vec::new(), error: Some(Cause::Closed.into()) }
}

/// Judges each attempt in turn, and describes the verdicts and the last attempt's ending.
/// `failed!` is a failure that can have changed data.
fn outcome(batch: Batch, attempts: &[Delivery]) -> String {
    let (mut ledger, mut ending) = (Ledger::new(&batch), Ending::Settled);
    for delivery in attempts {
        let mut judge = Judge::new(&batch, &mut ledger, &delivery.bytes);
        let (reader, all) = (&mut DeliveryReader::new(delivery), 0..batch.len());
        ending = match (batch.once(0), batch.group(0)) {
            (None, None) => judge.command(0, reader),
            (None, Some(_)) => judge.group(all, reader),
            (Some(_), _) => match reader.next() {
                super::CommandResult::Reply(reply) => {
                    judge.answer(&Ops::Run(all), "me", ReceiptAnswer::parse(reply))
                }
                heard => judge.silence(&Ops::Run(all), heard, reader),
            },
        };
    }
    let mut text = String::new();
    for op in &Report::new(0, batch, ledger) {
        text += op.verdict().as_str();
        text += if op.verdict() == Verdict::Failed && op.effects_possible() { "!" } else { "" };
        text += if op.is_duplicate() { " (duplicate) " } else { " " };
    }
    text + "-> " + format!("{ending:?}").split('(').next().unwrap()
}

#[test]
fn a_command_is_judged_by_its_reply() {
    for (command, reply, expected) in [
        ("INCR n", ":1|", "confirmed -> Settled"),
        ("GET k", "$-1|", "confirmed -> Settled"),
        ("SET k v NX", "$-1|", "unmet -> Settled"),
        ("EXPIRE k 5", ":0|", "unmet -> Settled"),
        ("INCR n", "-WRONGTYPE no|", "failed -> Settled"),
        ("INCR n", "-MOVED 1 a:1|", "failed -> Refused"),
        ("INCR n", "-OOM no|", "failed -> Refused"),
        ("INCR n", "-NEWCODE no|", "failed! -> Settled"),
        ("HINCRBYFLOAT k f inf", "-ERR not a float|", "failed! -> Settled"),
        ("HINCRBYFLOAT k f 1", "-READONLY no|", "failed -> Refused"),
        // A script can write, and then say anything.
        ("EVAL s 0", "-MOVED 1 a:1|", "failed! -> Settled"),
        ("EVAL s 0", "-NOTRUN it did not run|", "failed! -> Settled"),
        ("EVAL s 0", "+QUEUED|", "confirmed -> Settled"),
        // A proxy can give up on a command that the server goes on to run.
        ("INCR n", "-ERR Connection timed out|", "unknown -> Settled"),
        ("INCR n", "-UNKNOWN it may have run|", "unknown -> Settled"),
        ("EVAL s 0", "-UNKNOWN it may have run|", "unknown -> Settled"),
        ("EVAL s 0", "-UNKNOWN user|", "failed! -> Settled"),
        ("INCR n", "-NOTRUN it did not run|", "not_run -> Settled"),
        ("INCR n", "+QUEUED|", "unknown -> Settled"),
    ] {
        let outcome = outcome(batch_of(command), &[delivery(reply, 1)]);
        assert_eq!(outcome, expected, "{command}: {reply}");
    }
}

#[test]
fn only_a_success_ends_the_doubt_of_a_lost_reply() {
    let lost = || delivery("", 1);
    for (attempts, expected) in [
        (vec![delivery("", 0)], "not_run -> Unsent"),
        (vec![lost()], "unknown -> Lost"),
        (vec![lost(), delivery("", 0)], "unknown -> Unsent"),
        (vec![lost(), delivery("-OOM no|", 1)], "unknown -> Refused"),
        (vec![lost(), delivery("$-1|", 1)], "unknown -> Settled"),
        (vec![lost(), delivery("+OK|", 1)], "confirmed -> Settled"),
        (vec![delivery("-OOM no|", 1), delivery("$-1|", 1)], "unmet -> Settled"),
    ] {
        assert_eq!(outcome(batch_of("SET k v NX"), &attempts), expected, "{attempts:?}");
    }
}

#[test]
fn a_group_is_judged_by_every_reply_from_multi_to_exec() {
    let after_queueing = |exec: &str| format!("+OK|+QUEUED|+QUEUED|{exec}");
    let refused_exec = "-EXECABORT Transaction discarded because of: OOM no|";
    for (replies, sent, expected) in [
        (&*after_queueing("*2|:1|:1|"), 4, "confirmed confirmed -> Settled"),
        (&after_queueing("*2|-WRONGTYPE no|:1|"), 4, "failed confirmed -> Settled"),
        (&after_queueing("*-1|"), 4, "not_run not_run -> Conflict"),
        (&after_queueing("-MOVED 1 a:1|"), 4, "not_run not_run -> Refused"),
        (&after_queueing(refused_exec), 4, "not_run not_run -> Refused"),
        (&after_queueing("*1|:1|"), 4, "unknown unknown -> Irregular"),
        (&after_queueing("-ERR upstream failure|"), 4, "unknown unknown -> Irregular"),
        ("+OK|+QUEUED|-OOM no|-EXECABORT no|", 4, "not_run failed -> Refused"),
        ("+OK|-ERR unknown command|+QUEUED|-EXECABORT no|", 4, "failed not_run -> Settled"),
        (&after_queueing(""), 4, "unknown unknown -> Lost"),
        (&after_queueing(""), 3, "not_run not_run -> Unsent"),
        ("", 1, "not_run not_run -> Unsent"),
        // If MULTI is denied, the commands after it run all the same, whatever EXEC says.
        ("-NOPERM no|:1|:1|-EXECABORT no|", 4, "confirmed confirmed -> Irregular"),
        ("-NOPERM no|:1|", 3, "confirmed unknown -> Irregular"),
        ("", 2, "unknown not_run -> Lost"),
    ] {
        let outcome = outcome(batch_of("INCR a; INCR b"), &[delivery(replies, sent)]);
        assert_eq!(outcome, expected, "{replies} of {sent}");
    }
}

#[test]
fn a_receipt_speaks_for_every_attempt_and_its_absence_does_not() {
    let (unmet, unknown) = ("unmet -> Settled", "unknown -> Settled");
    // The script's answer, its outcome as a first attempt, and its outcome after a lost reply.
    for (answer, first, resent) in [
        (["ran", "+OK|"].as_slice(), "confirmed -> Settled", "confirmed -> Settled"),
        (&["ran", "$-1|"], unmet, unmet),
        (&["ran", "-WRONGTYPE no|"], "failed -> Settled", "failed -> Settled"),
        (&["ran", ""], unknown, unknown),
        (&["found", "$-1|", "me.0"], unmet, unmet),
        (
            &["found", "$-1|", "you.0"],
            "unmet (duplicate) -> Settled",
            "unmet (duplicate) -> Settled",
        ),
        (&["found", "#f|", "me.0"], "confirmed -> Settled", "confirmed -> Settled"),
        (&["found", "$9|cut", "me.0"], unknown, unknown),
        (&["mismatch"], "failed -> Settled", "failed -> Settled"),
        (&["void"], "not_run -> Settled", "not_run -> Settled"),
        (&["absent"], "not_run -> Settled", unknown),
        (&["refused", "OOM no"], "failed -> Refused", "unknown -> Refused"),
        (&["refused", "NOPERM no"], "failed -> Settled", unknown),
        (&["unproven", "evicted"], "not_run -> Stale", unknown),
        (&["unreadable"], "not_run -> Settled", unknown),
        (&["interrupted"], unknown, unknown),
        (&["something new"], unknown, unknown),
    ] {
        let mut bytes = Vec::new();
        crate::resp::encode(&mut bytes, answer.iter().map(|part| part.replace('|', "\r\n")));
        let answered = || Delivery { bytes: bytes.clone().into(), ..delivery("", 1) };
        let batch = || Batch::with_id("id", batch_of("SET k v NX"));
        assert_eq!(outcome(batch(), &[answered()]), first, "{answer:?}");
        assert_eq!(outcome(batch(), &[delivery("", 1), answered()]), resent, "{answer:?} again");
    }
}
