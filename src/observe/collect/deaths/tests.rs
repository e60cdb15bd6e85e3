use super::*;

const POSTMASTER: Pid = 1;
const KERNEL: Pid = 0;

/// Who sent the signal if anyone was seen to, whether the OOM killer marked the process, and its wait status.
type Exit = (Option<Pid>, bool, i32);

fn causes(exits: &[Exit]) -> Vec<Cause> {
    let (mut deaths, processes) = (Deaths::new(Clock::new()), Processes::new(Clock::new()));
    for (pid, (sender, is_marked, wait_status)) in (100..).zip(exits) {
        if let Some(sender) = *sender {
            let header =
                bpf::header { pid, detail: libc::WTERMSIG(*wait_status) as u64, ..Default::default() };
            deaths.note_kill(&bpf::kill {
                header,
                sender,
                from_kernel: (sender == KERNEL).into(),
                ..Default::default()
            });
        }
        if *is_marked {
            deaths.note_victim(pid);
        }
        deaths.note_last_state(LastState { pid, ..LastState::default() });
        deaths.note_exit(pid, Some(*wait_status), 0, &processes, Some(POSTMASTER));
    }
    let cause =
        |event: Event| if let EventKind::Death(death) = event.what { Some(death.cause) } else { None };
    deaths.take_events(&processes, true).into_iter().filter_map(cause).collect()
}

#[test]
fn a_kill_of_a_process_that_a_crash_was_ending_has_no_post_mortem_of_its_own() {
    const SECOND: u64 = 1_000_000_000;
    // The second victim, and the seconds at which it started and died. The first died at 10.
    for (pid, started, died, expected) in
        [(101, 5, 13, 1), (101, 11, 13, 2), (101, 5, 60, 2), (POSTMASTER, 5, 13, 2)]
    {
        let (mut deaths, mut processes) = (Deaths::new(Clock::new()), Processes::new(Clock::new()));
        let events = [(100, 5, 10), (pid, started, died)].into_iter().flat_map(|(pid, started, died)| {
            processes.observe(
                &bpf::process { pid, started: started * SECOND, ..Default::default() },
                died * SECOND,
            );
            deaths.note_victim(pid);
            deaths.note_exit(pid, Some(libc::SIGKILL), died * SECOND, &processes, Some(POSTMASTER));
            deaths.take_events(&processes, true)
        });
        let is_first =
            |event: &Event| matches!(&event.what, EventKind::Death(death) if death.others.is_some());
        assert_eq!(events.filter(is_first).count(), expected, "{pid} from {started} to {died}");
    }
}

fn doom(deaths: &mut Deaths, processes: &mut Processes, pid: Pid) {
    let process = bpf::process { pid, ..Default::default() };
    processes.observe(&process, 0);
    let header = bpf::header { pid, detail: libc::SIGKILL as u64, ..Default::default() };
    deaths.note_kill(&bpf::kill { header, process, from_kernel: 1, ..Default::default() });
    deaths.note_victim(pid);
}

fn end(deaths: &mut Deaths, processes: &mut Processes, pid: Pid) {
    deaths.note_exit(pid, Some(libc::SIGKILL), 0, processes, Some(POSTMASTER));
    processes.retire(pid, Time::MIN);
}

fn let_time_pass(deaths: &mut Deaths) {
    let crash = deaths.crash.as_mut().unwrap();
    crash.noticed -= 2 * LONGEST_WAIT;
    crash.last_noticed -= 2 * LONGEST_WAIT;
}

#[test]
fn a_victim_that_is_slow_to_exit_is_still_a_part_of_its_kill() {
    // What is known of the second victim when the first exits.
    for (is_seen, is_doomed) in [(true, true), (true, false), (false, false)] {
        let (deaths, processes) = (&mut Deaths::new(Clock::new()), &mut Processes::new(Clock::new()));
        doom(deaths, processes, 100);
        if is_doomed {
            doom(deaths, processes, 101);
        } else if is_seen {
            processes.observe(&bpf::process { pid: 101, ..Default::default() }, 0);
        }
        end(deaths, processes, 100);
        if !is_doomed {
            doom(deaths, processes, 101);
        }
        let_time_pass(deaths);
        assert_eq!(deaths.take_events(processes, false).len(), 0);
        end(deaths, processes, 101);
        let_time_pass(deaths);
        assert_eq!(deaths.take_events(processes, false).len(), 1);
    }
}

#[test]
fn a_crash_is_left_open_after_each_of_its_deaths() {
    let (deaths, processes) = (&mut Deaths::new(Clock::new()), &mut Processes::new(Clock::new()));
    doom(deaths, processes, 100);
    end(deaths, processes, 100);
    let_time_pass(deaths);
    let before = Instant::now();
    doom(deaths, processes, 101);
    end(deaths, processes, 101);
    let crash = deaths.crash.as_mut().unwrap();
    assert!(crash.last_noticed >= before);
    // In the future, so that no stall of this test can close the crash.
    crash.last_noticed += LONGEST_AFTERMATH;
    assert_eq!(deaths.take_events(processes, false).len(), 0);
}

#[test]
fn a_death_is_an_oom_kill_only_on_the_kernels_word() {
    const WITH_CORE: i32 = 0x80;
    let oom_kill = (Some(KERNEL), true, libc::SIGKILL);
    for (exits, expected) in [
        (&[(None, false, 0), (None, false, 2 << 8)][..], &[][..]),
        (&[oom_kill], &[Cause::OomKill]),
        (&[(None, true, libc::SIGKILL)], &[Cause::OomKill]),
        // The kernel also sends SIGKILL when a container ends.
        (&[(Some(KERNEL), false, libc::SIGKILL)], &[Cause::Killed]),
        (&[(Some(50), false, libc::SIGKILL)], &[Cause::Killed]),
        (&[(None, false, libc::SIGTERM)], &[Cause::Killed]),
        (&[(None, false, libc::SIGSEGV | WITH_CORE)], &[Cause::Crash]),
        (&[oom_kill, oom_kill], &[Cause::OomKill]),
        (&[(Some(50), false, libc::SIGKILL); 2], &[Cause::Killed; 2]),
        // After a crash, the postmaster's own kills are no further deaths.
        (&[oom_kill, (Some(POSTMASTER), false, libc::SIGKILL)], &[Cause::OomKill]),
    ] {
        assert_eq!(causes(exits), expected, "{exits:?}");
    }
}
