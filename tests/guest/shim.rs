//! The shim's hooks and its gang switch, under use and under abuse.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::time::Duration;

use rand::{Rng, RngExt, SeedableRng};
use serde_json::json;
use shim::{Shim, What};

use crate::machine::*;
use crate::sandbox::*;

const LONG: Duration = Duration::from_secs(600);

fn is_stopped(pid: u32) -> bool {
    state(pid) == Some('T')
}

/// By the kernel's own counts: switches, preemptions and nanoseconds run.
fn counts(pid: u32) -> [u64; 3] {
    let process = procfs::process::Process::new(pid as i32).unwrap();
    // Only a task that is off its CPU has a place in which it waits.
    until("it to leave its CPU", || is_stopped(pid) && process.wchan().unwrap() != "0");
    let (status, ran) = (process.status().unwrap(), process.schedstat().unwrap().sum_exec_runtime);
    let forced = status.nonvoluntary_ctxt_switches.unwrap();
    [status.voluntary_ctxt_switches.unwrap() + forced, forced, ran]
}

#[test]
fn switch_counts_and_records_agree_with_the_kernels_own() {
    let (_module, mut sandbox) = (Module::load(), Sandbox::new());
    sandbox.start(&format!("exec taskset 1 sh -c '{BUSY}'"));
    let job = sandbox.start(
        "exec taskset 1 perl -e 'kill STOP, $$; for (1..200) { select $x, $x, $x, 0.001; $n++ for 1..$_ * 100 }
         $n++ for 1..2e6; open F, q(>done); kill STOP, $$'",
    );
    let (shim, before) = (Shim::open().unwrap(), counts(job));
    let mut rings = shim.rings(4096).unwrap();
    shim.join(5, job as i32).unwrap();
    kill(job, Signal::SIGCONT);
    until("the job to finish", || sandbox.path("done").exists());
    let after = counts(job);
    let ([switches, forced, ran], usage) =
        ([0, 1, 2].map(|at| after[at] - before[at]), shim.usage(5).unwrap());
    assert!(forced > 0 && switches > forced + 100, "{switches} {forced}");
    assert_eq!((usage.switches, usage.preemptions), (switches, forced));
    assert!((0.9..1.1).contains(&(usage.run.as_nanos() as f64 / ran as f64)), "{usage:?} {ran}");

    let mut records = Vec::new();
    rings.drain(|record| records.push(record));
    assert!(
        records.is_sorted_by_key(|r| r.tsc)
            && records.iter().all(|r| (r.cpu, r.tid) == (0, job as i32))
    );
    let count = |what| records.iter().filter(|record| record.what == what).count() as u64;
    let seen = [What::In(5), What::Preempted(5), What::Blocked(5)].map(count);
    assert_eq!((seen, rings.lost()), ([switches, forced, switches - forced], 0));
    assert_eq!(shim.usage(4).unwrap().switches, 0);
}

#[test]
fn a_full_ring_drops_records_and_holds_nobody_up() {
    let (_module, mut sandbox) = (Module::load(), Sandbox::new());
    let job = sandbox
        .start("exec taskset 1 perl -e 'kill STOP, $$; select $x, $x, $x, 0.001 for 1..300'");
    until("the job", || is_stopped(job));
    let shim = Shim::open().unwrap();
    let (mut rings, mut kept) = (shim.rings(128).unwrap(), 0);
    shim.join(0, job as i32).unwrap();
    kill(job, Signal::SIGCONT);
    assert!(sandbox.wait(job).success());
    rings.drain(|_| kept += 1);
    assert!(kept >= 128 && rings.lost() >= 400, "{kept} {}", rings.lost());
}

#[test]
fn a_fork_storm_is_followed_exactly_and_stopped_whole_through_hotplug() {
    let (_module, mut sandbox) = (Module::load(), Sandbox::new());
    // Each grandchild outlives its parent.
    let root = sandbox.start(
        "exec perl -e 'kill STOP, $$; fork; fork;
         while (1) { if (!fork) { fork or select $x, $x, $x, 0.05; exit } wait }'",
    );
    until("the job", || is_stopped(root));
    let shim = Shim::open().unwrap();
    let mut rings = shim.rings(1024).unwrap();
    shim.join(1023, root as i32).unwrap();
    kill(root, Signal::SIGCONT);
    let mut seen = std::collections::BTreeSet::new();
    for round in 0..40 {
        let before = seen.len();
        until("more forks", || {
            seen.extend(shim.members(1023).unwrap());
            seen.len() > before + 8
        });
        if round % 5 == 0 {
            sh(&format!("echo {} >/sys/devices/system/cpu/cpu1/online", round / 5 % 2));
        }
        shim.switch(&[1023], &[], LONG).unwrap();
        until("the members to be all the job's processes, and stopped", || {
            let mut members: Vec<u32> =
                shim.members(1023).unwrap().into_iter().map(|p| p as u32).collect();
            members.sort();
            members.iter().all(|pid| is_stopped(*pid)) && members == sandbox.processes()
        });
        shim.switch(&[], &[], LONG).unwrap();
        rings.drain(drop);
    }
    shim.switch(&[1023], &[], LONG).unwrap();
    sandbox.end_processes();
    until("every member to go", || shim.info().unwrap().members == 0);
    assert_eq!(shim.info().unwrap().missed, 0);
}

#[test]
fn a_lapsed_lease_or_a_closed_session_resumes_what_it_stopped_and_no_more() {
    let (_module, mut sandbox) = (Module::load(), Sandbox::new());
    let [ours, spared, theirs, other] = [0; 4].map(|_| sandbox.start(IDLE));
    let shim = Shim::open().unwrap();
    [ours, spared, theirs].into_iter().for_each(|pid| shim.join(0, pid as i32).unwrap());
    shim.join(1, other as i32).unwrap();
    kill(theirs, Signal::SIGSTOP);
    let stopped_are = |wanted: [bool; 4]| {
        until("stops", || [ours, spared, theirs, other].map(is_stopped) == wanted)
    };
    shim.switch(&[0], &[spared as i32], LONG).unwrap();
    stopped_are([true, false, true, false]);
    shim.switch(&[1], &[], LONG).unwrap();
    stopped_are([false, false, true, true]);
    shim.switch(&[1], &[], Duration::from_millis(100)).unwrap();
    stopped_are([false, false, true, false]);
    assert_eq!(shim.info().unwrap().lapses, 1);
    shim.switch(&[0, 1], &[], LONG).unwrap();
    stopped_are([true; 4]);
    assert!(!try_sh(Module::UNLOAD).status.success());
    drop(shim);
    stopped_are([false, false, true, false]);
}

#[test]
fn killing_or_stopping_daemon_and_guardian_together_leaves_nothing_stopped() {
    let _module = Module::load();
    for (gate, signal) in
        [("shim", Signal::SIGKILL), ("auto", Signal::SIGKILL), ("shim", Signal::SIGSTOP)]
    {
        let mut sandbox = Sandbox::new();
        sandbox.binary = "/usr/bin/consolidator".into();
        drop(Machine::with(""));
        let daemon = sandbox.daemon(gate, &(TURNS.replace("60ms", "700ms") + UNHURRIED));
        let jobs = ["a", "b"].map(|name| sandbox.job(name, TICKING));
        jobs.into_iter().for_each(|job| see_turns(job, 1));
        let status = sandbox.status();
        assert_eq!(group(&status, "a")["gate"], "shim");
        assert!(group(&status, "a")["switches"].as_u64() > Some(0));
        let guardian = status["guardian_pid"].as_u64().unwrap() as u32;
        // The guardian is stopped first, so that it cannot be the one who resumes them.
        kill(guardian, Signal::SIGSTOP);
        stop_in_a_pause(daemon, || jobs.into_iter().any(is_stopped));
        [guardian, daemon].into_iter().for_each(|pid| kill(pid, signal));
        jobs.into_iter().for_each(see_it_run);
    }
}

#[test]
fn the_service_uses_the_shim_and_doctor_and_the_self_test_find_it() {
    let _module = Module::load();
    let _machine = Machine::taking_turns("[['a'], ['b']]");
    let jobs = ["a", "b"].map(|name| (name, service(name, TICKING)));
    jobs.iter()
        .for_each(|(name, pid)| drop(sh(&format!("consolidator register {name} --pid {pid}"))));
    assert_eq!(group(&status(), "a")["gate"], json!("shim"));
    see_turns(jobs[0].1, 1);
    sh("consolidator doctor | grep '^shim *active'");
    sh("consolidator doctor --self-test | grep '^faults have addresses, by the shim *passed'");
    let refusal = try_sh("setpriv --reuid 1001 consolidator doctor | grep '^shim.*it is for root'");
    assert!(refusal.status.success());
}

#[test]
fn a_hundred_loads_and_unloads_leave_nothing() {
    let (_module, mut sandbox) = (Module::load(), Sandbox::new());
    let job = sandbox.start(TICKING);
    // The kernel names the module's allocations only while it is loaded.
    let names = |file, name| std::fs::read_to_string(file).unwrap().contains(name);
    let has_rings = || names("/proc/vmallocinfo", "[consolidator_shim]");
    let per_cpu = || sh("awk '/^Percpu/ { print $2 }' /proc/meminfo").parse::<u32>().unwrap();
    assert!(names("/proc/slabinfo", "cons_process"));
    sh(Module::UNLOAD);
    let before = per_cpu();
    for _ in 0..100 {
        sh(Module::LOAD);
        let shim = Shim::open().unwrap();
        let rings = shim.rings(128).unwrap();
        shim.join(0, job as i32).and_then(|()| shim.switch(&[0], &[], LONG)).unwrap();
        shim.trace(job as i32, shim::Source::Faults, 1).unwrap();
        assert!(has_rings());
        drop((shim, rings));
        assert!(!has_rings());
        sh(Module::UNLOAD);
    }
    // A hundred sessions take 2,400 KiB on each CPU.
    until("its memory to be freed", || {
        !names("/proc/slabinfo", "cons_process") && per_cpu() < before + 2400
    });
    see_it_run(job);
    sh(Module::LOAD);
}

#[test]
fn malformed_requests_are_refused() {
    let (_module, mut sandbox) = (Module::load(), Sandbox::new());
    let job = sandbox.start(IDLE) as i32;
    let [shim, rival] = [0; 2].map(|_| Shim::open().unwrap());
    shim.join(0, job).unwrap();
    for (outcome, errno) in [
        (shim.join(shim::GROUPS, job), libc::EINVAL),
        (shim.join(0, -1), libc::EINVAL),
        (shim.join(0, 1), libc::EPERM),
        (shim.join(0, 2), libc::EPERM),
        (shim.join(0, i32::MAX), libc::ESRCH),
        (shim.join(1, job), libc::EBUSY),
        (rival.join(0, job), libc::EBUSY),
        (shim.usage(u32::MAX).map(drop), libc::EINVAL),
        (shim.rings(100).map(drop), libc::EINVAL),
        (shim.rings(1 << 31).map(drop), libc::EINVAL),
        (shim.trace(job, shim::Source::Faults, 1), libc::ENXIO),
        (shim.set_tracing(job, true), libc::ESRCH),
        (shim.switch(&[0], &vec![0; 70_000], LONG), libc::EINVAL),
    ] {
        assert_eq!(outcome.unwrap_err().raw_os_error(), Some(errno));
    }
    drop(shim);

    let device = File::options().read(true).write(true).open(shim::DEVICE).unwrap();
    let (mut random, mut errors) =
        (rand_pcg::Pcg64::seed_from_u64(1), std::collections::BTreeSet::new());
    for _ in 0..50_000 {
        // The only PID among these values is the job's, and none is an address of ours.
        let values = [0, 0, 1, 3, 128, job as u32, 1 << 23, i32::MAX as u32, u32::MAX];
        let mut words = [0_u32; 4096];
        words[..36].fill_with(|| values[random.random_range(0..values.len())]);
        if [3, 128].contains(&words[0]) || [3, 128].contains(&words[1]) {
            words[..2].copy_from_slice(&[0, job as u32]);
        }
        let size = [4, 8, 16, 24, 32, 144, 16383][random.random_range(0..7)];
        let request =
            random.next_u32() & 0xc000_0000 | size << 16 | 0xc900 | random.random_range(0..10);
        let address =
            if random.random_bool(0.9) { words.as_mut_ptr() } else { std::ptr::null_mut() };
        // SAFETY: the buffer is as large as any request can say.
        if unsafe { libc::ioctl(device.as_raw_fd(), request.into(), address) } < 0 {
            errors.extend(std::io::Error::last_os_error().raw_os_error());
        }
    }
    assert!([libc::ENOTTY, libc::EFAULT, libc::EINVAL].iter().all(|errno| errors.contains(errno)));
    drop(device);
    until("the job to be free", || !is_stopped(job as u32) && rival.info().unwrap().members == 0);
}

#[test]
fn a_tenant_behind_the_shim_is_frozen_so_that_it_cannot_resume_itself() {
    let _module = Module::load();
    let _machine = Machine::with(&format!("gate = 'shim'\n[scheduler]\n{UNHURRIED}"));
    let mut sandbox = Sandbox::new();
    let [secret, other] = [0; 2].map(|_| sandbox.start(TICKING));
    sh(&format!(
        "consolidator register other --pid {other}; consolidator register secret --pid {secret} --secure time"
    ));
    until("it to be frozen", || {
        kill(other, Signal::SIGCONT);
        let events = std::fs::read_to_string(cgroup(other).unwrap().join("cgroup.events"));
        events.is_ok_and(|events| events.contains("frozen 1"))
    });
    assert_eq!(status()["isolation_lost"], false);
}
