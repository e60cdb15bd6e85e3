use super::*;
use crate::domain::units::Time;

fn active(pid: Pid, megabytes: u64) -> Holder {
    Holder { statement: Some(Time::MIN), ..idle(pid, megabytes) }
}

fn idle(pid: Pid, megabytes: u64) -> Holder {
    Holder { pid, bytes: megabytes * MB, ..Holder::default() }
}

/// It had `action` done to it at `milliseconds`, when it had `then` MB and 30 MB were left.
fn after(action: Action, milliseconds: u64, then: u64, holder: Holder) -> Holder {
    let at = Duration::from_millis(milliseconds);
    let attempt = Attempt { action, at, statement: Some(Time::MIN), bytes: then * MB, headroom: 30 * MB };
    Holder { attempt: Some(attempt), ..holder }
}

/// Under a limit of 1000 MB, of which shared memory has 100. The reserve is 40 MB.
fn reading(milliseconds: u64, outside: u64, holders: &[Holder]) -> Pressure {
    Pressure {
        at: Duration::from_millis(milliseconds),
        limit: 1000 * MB,
        headroom: (900 - outside) * MB - bytes_of(holders),
        outside: outside * MB,
        scattered: 0,
        holders: holders.iter().cloned().sorted_by_key(|holder| std::cmp::Reverse(holder.bytes)).collect(),
    }
}

fn decisions(rules: Rules, readings: &[Pressure]) -> Vec<Decision> {
    let mut guard = Guard::with(rules);
    readings.iter().map(|reading| guard.decide(reading)).collect()
}

fn last_order(readings: &[Pressure]) -> Option<(Pid, Action)> {
    let last = decisions(Rules { acts_near_limit: true, ..Rules::default() }, readings).pop().unwrap();
    last.order.map(|order| (order.pid, order.action))
}

#[test]
fn the_cause_is_chosen_and_not_whoever_asks_next() {
    use Action::*;
    let exempt = |holder| Holder { restraint: Some(Restraint::Exempt), ..holder };
    let crowd =
        |more: &[Holder]| (10..20).map(|pid| active(pid, 50 + pid as u64)).chain(more.to_vec()).collect();
    // What others and the sessions had a minute ago, what they have now, and the order.
    for (name, (others_before, before), (others, now), expected) in [
        ("a runaway", (0, vec![]), (0, vec![active(1, 850), active(2, 20)]), Some((1, Cancel))),
        ("room to spare", (0, vec![]), (0, vec![active(1, 800)]), None),
        (
            "an idle hoarder",
            (0, vec![idle(1, 800)]),
            (0, vec![idle(1, 800), active(2, 70)]),
            Some((1, Terminate)),
        ),
        (
            "a crowd beside a larger one",
            (0, vec![active(1, 220)]),
            (0, crowd(&[active(1, 220)])),
            Some((19, Cancel)),
        ),
        ("another program grew", (50, vec![active(1, 200)]), (680, vec![active(1, 200)]), None),
        ("a runaway beside a larger program", (600, vec![]), (600, vec![active(1, 280)]), Some((1, Cancel))),
        ("an exempt runaway", (0, vec![]), (0, vec![exempt(active(1, 780)), active(2, 90)]), None),
        (
            "one of two is exempt",
            (0, vec![]),
            (0, vec![exempt(active(1, 480)), active(2, 390)]),
            Some((2, Cancel)),
        ),
    ] {
        let readings = [reading(0, others_before, &before), reading(60_000, others, &now)];
        assert_eq!(last_order(&readings), expected, "{name}");
    }
}

#[test]
fn a_program_that_grew_earlier_is_no_excuse_for_a_runaway() {
    // What others and one statement hold, minute by minute.
    for (name, course, expected) in [
        ("a runaway afterwards", &[(0, 0), (600, 0), (600, 280)][..], Some((1, Action::Cancel))),
        ("a slow one", &[(0, 0), (600, 0), (602, 100), (601, 200), (603, 280)], Some((1, Action::Cancel))),
        ("the program left no room", &[(0, 0), (600, 0), (820, 0), (820, 60)], None),
        ("the program goes on", &[(0, 0), (400, 100), (600, 150), (700, 180)], None),
    ] {
        let readings = (0..)
            .zip(course)
            .map(|(minute, &(others, own))| reading(minute * 60_000, others, &[active(1, own)]));
        assert_eq!(last_order(&readings.collect_vec()), expected, "{name}");
    }
}

#[test]
fn the_margin_follows_the_rate_of_growth() {
    for (milliseconds, expected) in [(100, Some((1, Action::Cancel))), (2000, None)] {
        let readings = [reading(0, 0, &[active(1, 650)]), reading(milliseconds, 0, &[active(1, 780)])];
        assert_eq!(last_order(&readings), expected, "{milliseconds}");
    }
}

#[test]
fn a_signal_is_awaited_before_anything_more_is_done() {
    use Action::*;
    let cancelled = |holder| after(Cancel, 60_000, 440, holder);
    let next_statement = |kept| Holder { statement: Some(Time::MAX), kept: kept * MB, ..idle(1, 440) };
    // How long after the cancel it is, what has become of that session, and the order.
    for (name, later, first, expected) in [
        ("it is aborting", 10, cancelled(active(1, 440)), None),
        ("it has let go", 10, cancelled(idle(1, 8)), None),
        ("it is slow to stop", 1500, cancelled(active(1, 440)), Some((2, Cancel))),
        ("it has caught the error", 2500, cancelled(active(1, 440)), Some((1, Terminate))),
        ("it is idle on the memory", 10, cancelled(idle(1, 440)), Some((1, Terminate))),
        ("it works on with the memory", 10, cancelled(next_statement(435)), Some((1, Terminate))),
        ("it has run away again", 500, cancelled(next_statement(5)), Some((1, Cancel))),
        ("it grows until its next check", 10, cancelled(active(1, 442)), None),
        ("it grows on into the limit", 10, cancelled(active(1, 455)), Some((1, RefuseMemory))),
        ("it is exiting", 10, after(Terminate, 60_000, 440, idle(1, 440)), None),
    ] {
        let readings = [reading(0, 0, &[]), reading(60_000 + later, 0, &[first, active(2, 430)])];
        assert_eq!(last_order(&readings), expected, "{name}");
    }
}

#[test]
fn a_parallel_statement_is_stopped_before_the_segment_that_would_not_fit() {
    let sharing = |megabytes| [Holder { dynamic_shared: megabytes * MB, ..active(1, megabytes + 10) }];
    for (before, now, expected) in [(250, 380, None), (380, 600, Some((1, Action::Cancel))), (600, 600, None)]
    {
        let readings = [reading(0, 0, &sharing(before)), reading(60_000, 0, &sharing(now))];
        assert_eq!(last_order(&readings), expected, "{before} to {now}");
    }
}

#[test]
fn only_a_statement_whose_next_copy_might_not_fit_is_capped() {
    let with_block = |block, held| Holder { large_block: block * MB, ..active(1, held) };
    let exempt = Holder { restraint: Some(Restraint::Exempt), ..with_block(300, 300) };
    for (name, outside, holder, expected) in [
        ("a large value", 0, with_block(300, 300), Some(580)),
        ("near the limit", 0, with_block(300, 890), Some(5)),
        ("at the limit", 0, with_block(300, 900), Some(1)),
        ("an aggregate", 0, Holder { aggregate_state: 300 * MB, ..active(1, 300) }, Some(580)),
        ("a small value", 0, with_block(100, 100), None),
        ("an array that is hardly used", 0, with_block(1000, 30), None),
        ("a sort", 0, with_block(0, 700), None),
        (
            "not yet stopped by its cancel",
            0,
            after(Action::Cancel, 59_990, 860, with_block(0, 860)),
            Some(20),
        ),
        (
            "a large value whose error is being logged",
            0,
            after(Action::RefuseMemory, 59_990, 860, with_block(300, 860)),
            Some(20),
        ),
        ("exempt", 0, exempt, None),
        ("beside the real cause", 800, with_block(30, 30), None),
    ] {
        let readings = [reading(0, 0, &[]), reading(60_000, outside, &[holder])];
        let caps = |acts_near_limit| {
            decisions(Rules { acts_near_limit, ..Rules::default() }, &readings).pop().unwrap().caps
        };
        assert_eq!(caps(true), Vec::from_iter(expected.map(|allowed| (1, allowed * MB))), "{name}");
        assert_eq!(caps(false), [], "{name}");
    }
}

#[test]
fn a_session_limit_acts_however_much_room_there_is_and_only_there() {
    let rules = Rules { session_limit: Some(500 * MB), ..Rules::default() };
    for (holders, expected) in [
        (
            vec![active(1, 501)],
            Some(Order { pid: 1, action: Action::Cancel, reason: Reason::OverGuardLimit }),
        ),
        (vec![active(1, 450), active(2, 440)], None),
    ] {
        assert_eq!(decisions(rules.clone(), &[reading(0, 0, &holders)])[0].order, expected);
    }
}

#[test]
fn by_default_it_warns_once_for_each_danger_and_orders_nothing() {
    let sizes = [100, 400, 700, 800, 880, 880, 880, 100, 100, 850];
    let readings =
        (0..).zip(sizes).map(|(step, size)| reading(step * 3000, 0, &[active(1, size)])).collect_vec();
    let decided = decisions(Rules::default(), &readings);
    assert!(decided.iter().all(|decision| decision.order.is_none()));
    assert_eq!(decided.iter().positions(|decision| decision.alarm.is_some()).collect_vec(), [2, 9]);
    assert_eq!(decided[2].alarm, Some(Outlook { culprit: Some(1), plan: Ok(Action::Cancel) }));
}

#[test]
fn it_says_why_it_would_do_nothing() {
    let by_shared_memory = Pressure { headroom: 10 * MB, ..reading(0, 5, &[active(1, 20)]) };
    let by_connections = Pressure { headroom: 10 * MB, scattered: 830 * MB, ..reading(0, 60, &[]) };
    for (now, restraint) in [
        (by_connections, Restraint::NothingToStop),
        (reading(0, 850, &[active(1, 30)]), Restraint::NotTheCause),
        (by_shared_memory, Restraint::NothingToStop),
    ] {
        let decided = decisions(Rules { acts_near_limit: true, ..Rules::default() }, &[now]).remove(0);
        assert_eq!(
            (decided.alarm, decided.order),
            (Some(Outlook { culprit: None, plan: Err(restraint) }), None)
        );
    }
}
