//! How evidence becomes one finding. tests/host/causes.rs has each row of the table against a real server.

use proptest::{collection::vec, prelude::*, sample::select};

use super::*;
use crate::explain::causes::{Account, Evidence};

/// A statement that has ended, with so many MB in each context.
fn statement(contexts: &[(&str, u64)]) -> Statement {
    let by_name =
        Vec::from_iter(contexts.iter().map(|(name, megabytes)| (Text::from(*name), megabytes * MB)));
    let total = by_name.iter().map(|(_, bytes)| bytes).sum();
    Statement {
        pid: 1,
        ended: Some(Time::default()),
        query: Some("VACUUM".into()),
        peak_bytes: total,
        context_growth: Some(ContextGrowth { by_name, total, private: total }),
        settings: Some(SETTINGS),
        ..Statement::default()
    }
}

/// Gives all of its first context to `count` nodes of one kind, each with an allowance of `allowed` MB.
fn owned(mut statement: Statement, purpose: Purpose, count: u64, allowed: Option<u64>) -> Statement {
    let (context, bytes) = statement.context_growth.as_ref().unwrap().by_name[0].clone();
    let node = PlanNode {
        allowed: allowed.map(|megabytes| megabytes * MB),
        holdings: vec![Holding { purpose, context, bytes: bytes / count }],
        ..PlanNode::default()
    };
    let plans = vec![Plan { nodes: vec![node; count as usize], ..Plan::default() }];
    statement.execution =
        Some(Arc::new(Execution { plans, task: Some(Task::Executing), ..Execution::default() }));
    statement
}

fn findings_of(statement: Statement) -> Vec<Finding> {
    findings_after([Tick { statements: vec![statement], ..tick(&[], GB) }])
}

#[test]
fn one_context_has_several_causes_and_only_evidence_tells_them_apart() {
    let (sorts, values) =
        (|size| statement(&[("Caller tuples", size)]), |size| statement(&[("ExprContext", size)]));
    let doing = |task, statement| Statement { task: Some(task), ..statement };
    let automatic = Session { kind: Some(Session::AUTOVACUUM.into()), ..Session::default() };
    let vacuum = doing(Task::Vacuuming, statement(&[("TopTransactionContext", 60)]));
    for (statement, expected) in [
        (owned(sorts(30), Purpose::Sort, 1, Some(32)), "info sort sort work_mem=4MB"),
        (owned(sorts(240), Purpose::Sort, 8, Some(32)), "warning work-mem-multiplied sort work_mem=4MB"),
        // A lower setting is no remedy for what already ignores it.
        (owned(sorts(240), Purpose::Sort, 1, Some(32)), "warning work-mem-multiplied sort"),
        (
            doing(Task::BuildingIndex, sorts(240)),
            "info maintenance-memory index-sort maintenance_work_mem=32MB",
        ),
        (sorts(240), "warning sort"),
        (owned(values(64), Purpose::Groups, 1, Some(64)), "info hash-table hash-aggregate work_mem=8MB"),
        (owned(values(300), Purpose::Groups, 1, Some(64)), "warning hash-table hash-aggregate-state"),
        (owned(values(70), Purpose::AggregateState, 1, None), "warning unbounded-aggregate aggregate-state"),
        (owned(values(40), Purpose::Values, 1, None), "info large-value large-value"),
        (values(70), "warning unbounded-aggregate"),
        (vacuum.clone(), "info maintenance-memory vacuum maintenance_work_mem=8MB"),
        (
            Statement { session: automatic, ..vacuum },
            "info maintenance-memory vacuum autovacuum_work_mem=8MB",
        ),
        (statement(&[("an extension's own", 100)]), "warning large-context"),
    ] {
        let [finding] = &findings_of(statement)[..] else { panic!("{expected} is not alone") };
        let advice = finding
            .setting
            .zip(finding.advised_value.as_ref())
            .map(|(name, value)| format!("{name}={value}"));
        let words =
            [finding.severity.name(), finding.id].into_iter().chain(finding.cause).chain(advice.as_deref());
        assert_eq!(words.into_iter().join(" "), expected);
        assert_eq!(finding.cause.is_none(), finding.remedy.contains("not known"), "{expected}");
    }
}

#[test]
fn a_statement_has_one_finding_with_its_whole_peak() {
    let mixed = owned(
        statement(&[("ExprContext", 145), ("MessageContext", 50), ("CacheMemoryContext", 20)]),
        Purpose::AggregateState,
        1,
        None,
    );
    let [finding] = &findings_of(mixed)[..] else { panic!("it is not alone") };
    assert_eq!(Vec::from_iter(finding.parts.iter().map(|part| part.bytes / MB)), [145, 50, 20]);
    assert!(finding.summary.contains("took 215 MB, 145 MB of it for"), "{}", finding.summary);
}

#[test]
fn a_report_keeps_only_a_statements_last_finding_at_its_worst_severity() {
    let running = Statement { ended: None, ..statement(&[("MessageContext", 900)]) };
    let limit = Limit { bytes: 1000 * MB, used: 990 * MB, ..Limit::default() };
    let host = Some(Host { limit, ..Host::default() });
    let holder = Backend { contexts: None, ..backend(1, "", 900) };
    let earlier = findings_after([Tick { host, statements: vec![running], ..tick(&[holder], 0) }]);
    assert!(earlier[0].summary.contains("has taken") && earlier[0].sql.is_some());
    let merged = merge(findings_of(statement(&[("expanded array", 950)])), earlier);
    let about_it = merged.iter().filter(|finding| finding.id != "near-limit");
    assert_eq!(
        Vec::from_iter(about_it.map(|finding| (finding.id, finding.severity, finding.sql.clone()))),
        [("function-variables", Severity::Critical, None)]
    );
}

#[test]
fn contexts_that_are_newer_than_the_ledger_count_in_full() {
    let ledger = Ledger { total: 3 * MB, in_contexts: MB, heap: Some(Heap::default()), ..Ledger::default() };
    let holder = Backend { ledger: Some(Arc::new(ledger)), ..backend(1, "CachedPlanSource", 171) };
    let findings = findings_after([tick(&[holder], GB)]);
    assert_eq!((findings[0].cause, findings[0].bytes / MB), (Some("prepared-statements"), 172));
}

#[test]
fn a_backends_findings_have_no_more_than_it_ever_had() {
    for (peak, expected) in [(99, 96), (136, 133)] {
        let ledger = Ledger { total: 80 * MB, in_contexts: 40 * MB, other: 37 * MB, ..Ledger::default() };
        let mut holder = Backend { ledger: Some(Arc::new(ledger)), ..backend(1, "ExecutorState", 77) };
        holder.counters.peak_private = peak * MB;
        let running = Statement { ended: None, ..statement(&[("ExecutorState", 96)]) };
        let findings = findings_after([Tick { statements: vec![running], ..tick(&[holder], GB) }]);
        assert_eq!(findings.iter().map(|finding| finding.bytes / MB).sum::<u64>(), expected, "{findings:?}");
    }
}

#[test]
fn contexts_that_were_read_before_a_statement_began_are_not_put_down_to_it() {
    let second = |count: i64| Time::default().shifted(count * 1000);
    for (inspected, expected) in [(1, 0), (3, 1)] {
        let ledger =
            Ledger { at: second(inspected), total: 80 * MB, in_contexts: 77 * MB, ..Ledger::default() };
        let mut busy = Backend { ledger: Some(Arc::new(ledger)), ..backend(1, "ExecutorState", 77) };
        busy.activity.started = Some(second(2));
        let findings = findings_after([tick(&[], GB), Tick { at: second(4), ..tick(&[busy], GB) }]);
        assert_eq!(findings.len(), expected, "{findings:?}");
    }
}

proptest! {
    #![proptest_config(crate::testing::seeded())]

    #[test]
    fn the_parts_add_up_to_the_peak(
        contexts in vec((select(&["ExprContext", "CacheMemoryContext", "Caller tuples", "odd"][..]), 0..900u64), 1..5),
        peak in 16..2000u64,
        shared in 0..16u64,
    ) {
        let contexts = contexts.into_iter().unique_by(|(name, _)| *name).collect_vec();
        let run = Statement { peak_bytes: peak * MB, dsm_bytes: shared * MB, ..owned(statement(&contexts), Purpose::Sort, 3, None) };
        let listed: u64 = Account::of(Evidence::of_statement(&run)).parts.iter().map(|part| part.touched).sum();
        prop_assert!((peak * MB - 2 * MB..=peak * MB).contains(&listed), "{listed}");
    }
}
