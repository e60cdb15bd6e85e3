//! The guard beside earlyoom, which watches only the whole machine. scripts/bench runs this.

use super::{
    cases::{Case, Culprit},
    *,
};

const BYSTANDERS: usize = 5;

#[test]
fn alone_beside_earlyoom() {
    let runaways = [
        (Culprit::Array, true),
        (Culprit::Aggregate, false),
        (Culprit::EqualSorts, false),
        (Culprit::Cast, false),
    ];
    let mut seeds = 0..;
    for (culprit, is_slow) in runaways {
        for protector in ["nothing", "earlyoom", "the guard"] {
            let case = Case::filling_the_host(culprit, is_slow, seeds.next().unwrap());
            let mut stage = case.stage((protector == "the guard").then_some(&["--guard"]));
            let _earlyoom = (protector == "earlyoom").then(|| {
                let mut earlyoom = Command::new(cache().join("unpacked/usr/bin/earlyoom"));
                // Its package's defaults, but for the priority that its manual advises.
                Guard::spawn(earlyoom.args(["-p", "-r", "0"]).stderr(std::process::Stdio::null()))
            });
            let mut bystanders = [(); BYSTANDERS].map(|()| stage.cluster.session());
            stage.start(&case);
            stage.wait_for_runaways(&case);

            let lost = |sessions: &mut [Session]| {
                sessions.iter_mut().map(|session| session.attempt("SELECT")).filter(Result::is_err).count()
            };
            let has_crashed = stage.cluster.log().contains("terminated by signal");
            let (runaways, bystanders) = (lost(&mut stage.actors.sessions), lost(&mut bystanders));
            println!(
                "{culprit:?} under {protector}: OOM kill {}, crash restart {has_crashed}; \
                 lost {runaways} of {} runaway sessions and {bystanders} of {BYSTANDERS} others",
                has_killed(),
                stage.actors.sessions.len()
            );
            match protector {
                "nothing" => assert!(has_killed()),
                "the guard" => assert!(!has_killed() && bystanders == 0),
                _ => {}
            }
        }
    }
}
