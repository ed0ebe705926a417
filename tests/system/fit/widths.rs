//! Who gets how many threads.

use super::support::*;
use crate::sandbox::*;

/// A sandbox with these programs built, and the number of CPUs.
fn with(programs: &str) -> Option<(Sandbox, u64)> {
    let sandbox = Sandbox::new();
    let cpus = several_cpus().filter(|_| builds(&sandbox, programs))?;
    Some((sandbox, cpus))
}

/// How often its first thread has gone to sleep.
fn sleeps(pid: u32) -> u64 {
    procfs::process::Process::new(pid as i32)
        .unwrap()
        .status()
        .unwrap()
        .voluntary_ctxt_switches
        .unwrap()
}

#[test]
fn blas_widths_add_up_to_the_cpus_as_peers_come_stop_and_die() {
    let _machine = own_machine();
    let Some((mut sandbox, cpus)) = with(BLAS) else { return };
    let first = sandbox.start("exec $C fit ./blas until end");
    until("the full width", || width(&sandbox, first) == Some(cpus));
    // The second is a forked worker, which inherits a BLAS that is set up already.
    let parent = sandbox.start("exec $C fit ./blas product worker until end");
    let second = find("the worker", || {
        sandbox.read(&format!("/proc/{parent}/task/{parent}/children")).trim().parse().ok()
    });
    for signal in [Signal::SIGSTOP, Signal::SIGKILL] {
        until("equal shares", || {
            let widths = [first, second].map(|pid| width(&sandbox, pid).unwrap_or(0));
            widths[0] + widths[1] == cpus && widths[0].abs_diff(widths[1]) <= 1
        });
        reported(&sandbox, first, "the reason", |now| now["blas"]["reason"] == "peers");
        kill(second, signal);
        until("the full width", || width(&sandbox, first) == Some(cpus));
        if signal == Signal::SIGSTOP {
            kill(second, Signal::SIGCONT);
        }
    }
}

#[test]
fn blas_makes_room_for_outside_load_and_for_its_own_callers() {
    let _machine = own_machine();
    let Some((mut sandbox, cpus)) = with(BLAS) else { return };
    let job = sandbox.start("exec $C fit ./blas until end");
    let hogs = hogs(&mut sandbox);
    reported(&sandbox, job, "narrowing", |now| now["blas"]["reason"] == "outside");
    until("the getter to agree", || width(&sandbox, job).is_some_and(|width| width < cpus));
    end(hogs);
    until("the full width", || width(&sandbox, job) == Some(cpus));
    end(vec![job]);
    let job = sandbox.start("exec $C fit ./blas thread-until end until end");
    reported(&sandbox, job, "narrowing", |now| now["blas"]["reason"] == "callers");
}

#[test]
fn an_idle_process_rests_at_full_width_and_follows_again_when_it_works() {
    let _machine = own_machine();
    let Some((mut sandbox, cpus)) = with(BLAS) else { return };
    hogs(&mut sandbox);
    let job = sandbox.start("mkfifo wake; exec $C fit ./blas until rest read wake until end");
    until("narrowing", || width(&sandbox, job).is_some_and(|width| width < cpus));
    sandbox.write("rest", "");
    let wakings = || {
        let threads = procfs::process::Process::new(job as i32).unwrap().tasks().unwrap();
        threads
            .map(|thread| thread.unwrap().status().unwrap().voluntary_ctxt_switches.unwrap())
            .sum::<u64>()
    };
    until("the watcher to rest", || {
        let before = wakings();
        std::thread::sleep(std::time::Duration::from_millis(300));
        wakings() == before
    });
    reported(&sandbox, job, "the full width", |now| now["blas"]["threads"] == cpus);
    sandbox.write("wake", "");
    reported(&sandbox, job, "narrowing", |now| now["blas"]["reason"] == "outside");
}

#[test]
fn a_count_that_was_asked_for_stands_until_it_is_put_back() {
    let _machine = own_machine();
    let linked = "gcc -no-pie -DLINKED -pthread $P/blas.c -ldl -l:libopenblas.so.0 -o linked";
    let Some((mut sandbox, cpus)) = with(&format!("{BLAS} && {linked}")) else { return };
    let asking = [
        format!("OPENBLAS_NUM_THREADS={cpus} exec $C fit ./blas until end"),
        format!("OPENBLAS_NUM_THREADS=0 OMP_NUM_THREADS={cpus} exec $C fit ./blas until end"),
        format!("exec $C fit ./blas alias set {cpus} until end"),
        format!("exec $C fit ./linked set {cpus} until end"),
        format!("exec $C fit --threads {cpus} ./blas until end"),
        format!("exec $C fit ./blas save set {cpus} until restore restore until end"),
    ];
    let jobs = asking.map(|script| sandbox.start(&script));
    // One that has asked for nothing shows that the crowd has been seen.
    let follower = sandbox.start("exec $C fit ./blas until end");
    until("narrowing", || width(&sandbox, follower).is_some_and(|width| width < cpus));
    for job in jobs {
        reported(&sandbox, job, "the reason", |now| {
            ["asked", "fixed"].iter().any(|why| now["blas"]["reason"] == *why)
        });
        assert_eq!(find("a width", || width(&sandbox, job)), cpus);
    }
    sandbox.write("restore", "");
    until("narrowing", || width(&sandbox, jobs[5]).is_some_and(|width| width < cpus));
}

#[test]
fn a_steady_width_never_changes() {
    let _machine = own_machine();
    let Some((mut sandbox, cpus)) = with(BLAS) else { return };
    let hogs = hogs(&mut sandbox);
    let steady = sandbox.start("exec $C fit --steady ./blas until end");
    let first = find("a width", || width(&sandbox, steady));
    assert!(first < cpus);
    end(hogs);
    let before = cpu_seconds(steady);
    until("a second of work alone", || cpu_seconds(steady) > before + 1.0);
    assert_eq!(width(&sandbox, steady), Some(first));
}

#[test]
fn openmp_starts_as_wide_as_there_is_room_unless_the_user_has_chosen() {
    let _machine = own_machine();
    for runtime in [GOMP, LLVM] {
        let Some((mut sandbox, cpus)) = with(runtime) else { continue };
        let full = format!("{cpus} {cpus}");
        until("the full width on an idle machine", || said(&sandbox, "$C fit ./team") == full);
        assert_eq!(said(&sandbox, "$C fit --threads 3 ./team"), "3 3");
        // The workers of a test runner count before they have any pool.
        for load in [BUSY.to_owned(), format!("exec $C fit sh -c '{BUSY}'")] {
            let loads: Vec<u32> = (0..cpus).map(|_| sandbox.start(&load)).collect();
            until("the load", || loads.iter().all(|pid| cpu_seconds(*pid) > 0.05));
            assert_eq!(said(&sandbox, "$C fit ./team"), "1 1", "{load}");
            assert_eq!(said(&sandbox, &format!("OMP_NUM_THREADS={cpus} $C fit ./team")), full);
            assert_eq!(said(&sandbox, "$C fit env CONSOLIDATOR_FIT=off ./team"), full);
            assert_eq!(said(&sandbox, "OMP_PROC_BIND=true $C fit ./team"), full);
            end(loads);
        }
    }
}

#[test]
fn a_forked_worker_is_narrowed_only_if_its_parent_has_not_used_the_width() {
    let _machine = own_machine();
    // The loader binds a call either as the program starts, or when it is first made.
    for binding in ["-Wl,-z,now", "-Wl,-z,lazy", "-fno-plt -no-pie"] {
        let Some((mut sandbox, cpus)) =
            with(&format!("gcc -fopenmp {binding} $P/late.c -o late && mkfifo wake"))
        else {
            return;
        };
        for (flags, early, width) in
            [("", "", 1), ("", "read", cpus), ("", "set", cpus), ("--steady", "", 1)]
        {
            // A passing load on the machine would narrow it at an early use.
            let job = find("a start at full width", || {
                let job = sandbox
                    .start(&format!("rm -f loaded; exec $C fit {flags} ./late {early} >result"));
                let story = find("its report", || {
                    fitted(&sandbox).into_iter().find(|story| story["pid"] == job)
                });
                until("the program to wait", || {
                    sandbox.path("loaded").exists() && state(job) == Some('S')
                });
                let now =
                    fitted(&sandbox).into_iter().find(|now| now["pid"] == job).unwrap_or(story);
                let is_wide = early.is_empty() || latest(&now)["openmp"]["threads"] == cpus;
                end(if is_wide { vec![] } else { vec![job] });
                is_wide.then_some(job)
            });
            let hogs = hogs(&mut sandbox);
            sandbox.write("wake", "");
            assert!(sandbox.wait(job).success());
            assert_eq!(
                sandbox.read("result"),
                format!("{width} {width} {width}\n"),
                "{binding} {flags} {early}"
            );
            end(hogs);
        }
    }
}

#[test]
fn a_team_that_stays_wide_sleeps_at_its_barriers_only_while_it_is_crowded() {
    let _machine = own_machine();
    let Some((mut sandbox, cpus)) = with(GOMP) else { return };
    let team = sandbox.start(&format!("OMP_NUM_THREADS={cpus} exec $C fit ./team {cpus}"));
    let hogs = hogs(&mut sandbox);
    reported(&sandbox, team, "passive waits", |now| now["passive_waits"] == true);
    let before = sleeps(team);
    until("it to sleep", || sleeps(team) > before + 1000);
    end(hogs);
    reported(&sandbox, team, "spinning", |now| {
        now["passive_waits"] == false && now["openmp"]["threads"] == cpus
    });
}

#[test]
fn a_team_that_asks_for_more_than_its_default_spins_again_once_it_has_room() {
    let _machine = own_machine();
    let Some((mut sandbox, cpus)) = with(GOMP) else { return };
    let hogs = hogs(&mut sandbox);
    let team = sandbox.start(&format!("exec $C fit ./team {cpus}threads"));
    // To ask for a status before it has been sized would add to the load.
    until("its first team", || !sandbox.read("out").is_empty());
    reported(&sandbox, team, "narrowing", |now| {
        now["openmp"]["threads"] == 1 && now["passive_waits"] == true
    });
    end(hogs);
    // Told of one CPU, the runtime would by itself sleep at every barrier that is at all uneven.
    until("half a second with few sleeps", || {
        let (slept, worked) = (sleeps(team), cpu_seconds(team));
        until("work", || cpu_seconds(team) > worked + 0.5);
        sleeps(team) < slept + 100
    });
}

#[test]
fn wide_teams_sleep_whether_they_are_of_one_job_or_of_two() {
    let _machine = own_machine();
    let Some((mut sandbox, cpus)) = with(GOMP) else { return };
    let team = format!("OMP_NUM_THREADS={cpus} ./team {cpus}");
    let sleeping = |sandbox: &Sandbox| {
        fitted(sandbox).iter().filter(|story| latest(story)["passive_waits"] == true).count()
    };
    for jobs in [format!("'{team}' '{team}'"), format!("'{team} & {team}'")] {
        let run = sandbox.start(&format!("exec $C run --fit {jobs}"));
        until("both teams to sleep", || sleeping(&sandbox) == 2);
        kill(run, Signal::SIGTERM);
        sandbox.wait(run);
        until("them to be gone", || fitted(&sandbox).is_empty());
    }
}

#[test]
fn a_quota_on_a_parent_cgroup_is_the_budget() {
    let _machine = own_machine();
    let Some(quota) = Quota::new() else { return };
    for runtime in [GOMP, LLVM] {
        let Some((sandbox, _)) = with(&format!("{runtime} && {BLAS}")) else { continue };
        assert_eq!(said(&sandbox, &quota.run("$C fit ./team")), "1 1");
        assert_eq!(
            said(&sandbox, &quota.run("$C fit ./blas product width threads")),
            "width 1\nthreads 1"
        );
        assert_eq!(said(&sandbox, &quota.run("$C fit ./blas set 2 product width")), "width 2");
    }
}
