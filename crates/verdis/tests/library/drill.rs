//! The losses that a `Drill` finds. The command's tests cover each kind.

use testkit::cmd;
use verdis::drill::{Certainty, Fault, FindingKind};

use crate::support::Rig;

async fn push_twenty_and_pop_one(rig: &Rig) {
    rig.drill.inject(Fault::cut_before("RPUSH").after(4).times(3));
    rig.drill.inject(Fault::lose_reply("LPOP"));
    for job in 0..20 {
        _ = rig.client.run(cmd(&format!("RPUSH jobs {job}"))).await;
    }
    _ = rig.client.run(cmd("LPOP jobs")).await;
    rig.settle(4).await;
}

#[tokio::test]
async fn ignored_verdicts_are_losses_until_they_are_accepted() {
    let rig = Rig::start().await;
    push_twenty_and_pop_one(&rig).await;
    assert_eq!(rig.server.query::<u64>("LLEN jobs"), 16);
    let findings = rig.drill.findings();
    assert!(findings.iter().all(|finding| finding.certainty() == Certainty::Likely));
    let found = Vec::from_iter(findings.iter().map(|finding| (finding.kind(), finding.count())));
    assert_eq!(found, [(FindingKind::LostWrite, 3), (FindingKind::LostPop, 1)]);

    rig.drill.accept_losses();
    assert_eq!(rig.drill.findings(), []);
    rig.drill.inject(Fault::cut_before("SADD"));
    _ = rig.client.run(cmd("SADD later 1")).await;
    rig.settle(5).await;
    assert_eq!(rig.drill.findings().len(), 1);
}

#[tokio::test]
async fn a_session_loses_nothing() {
    let rig = Rig::with(|builder| builder.exactly_once(true)).await;
    push_twenty_and_pop_one(&rig).await;
    assert_eq!(rig.server.query::<u64>("LLEN jobs"), 19);
    assert_eq!(rig.drill.findings(), []);
}
