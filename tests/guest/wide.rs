//! What needs two sockets and SMT. The guest has eight CPUs: neighbours are siblings, and each
//! four share a cache.

use serde_json::Value;
use types::CpuSet;

use crate::machine::*;
use crate::sandbox::*;

fn is_whole(cpus: &CpuSet) -> bool {
    let online: CpuSet = sh("cat /sys/devices/system/cpu/online").parse().unwrap();
    !cpus.is_empty() && cpus.iter().all(|cpu| cpus.contains(cpu ^ 1) || !online.contains(cpu ^ 1))
}

#[test]
fn reserved_sets_are_whole_cores_through_hotplug_and_are_undone_after_sigkill() {
    let _machine = Machine::with("");
    let [a, b, rest] = ["a", "b", "rest"].map(|name| service(name, IDLE));
    let pinned = service("pinned", "exec taskset -c 7 sleep 600");
    until("the pinning", || allowed(pinned).len() == 1);
    let before = (settings(), [a, b, rest, pinned].map(allowed));
    sh("consolidator register rest --unit job-rest; consolidator register pinned --unit job-pinned
        consolidator register a --unit job-a --cpus 3");
    assert_eq!(allowed(a).to_string(), "4-7");
    assert_eq!(sh("cat /sys/fs/cgroup/system.slice/job-a.service/cpuset.cpus"), "4-7");
    let refusal = try_sh("consolidator register b --unit job-b --cpus 3");
    assert!(stderr(&refusal).contains("2 of the 8 CPUs are free"), "{}", stderr(&refusal));
    sh(&format!("consolidator register b --pid {b} --cpus 1 --cpu-cap 0.5"));
    assert!(sh("cat /sys/fs/cgroup/system.slice/job-b.service/cpu.max").ends_with("000 100000"));

    let daemon = main_pid("consolidator");
    let are_apart = |sizes: [usize; 3]| {
        until("the sets to settle", || {
            let sets = [a, b, rest].map(allowed);
            let all: CpuSet = sets.iter().flat_map(CpuSet::iter).collect();
            sets.iter().all(is_whole)
                && sets.iter().map(CpuSet::len).eq(sizes)
                && all.len() == sizes.iter().sum::<usize>()
                && allowed(pinned).is_within(&sets[2])
                && allowed(daemon) == sets[2]
        });
    };
    let plug = |cpu: u32, online: u32| {
        sh(&format!("echo {online} >/sys/devices/system/cpu/cpu{cpu}/online"))
    };
    are_apart([4, 2, 2]);
    plug(5, 0);
    are_apart([3, 2, 2]);
    plug(4, 0);
    are_apart([2, 2, 2]);
    until("a note", || status()["notes"].to_string().contains("fewer cores than it asked for"));
    [4, 5].into_iter().for_each(|cpu| drop(plug(cpu, 1)));
    are_apart([4, 2, 2]);
    // systemd writes its own idea of each unit's limits again.
    sh("systemctl daemon-reload");
    are_apart([4, 2, 2]);

    sh("systemctl kill --signal KILL consolidator; systemctl stop consolidator");
    // The kernel lets nobody empty the cpuset of a cgroup that has processes. All CPUs mean the same.
    let mut after = settings();
    after.values_mut().filter(|value| *value == "0-7\n").for_each(|value| *value = "\n".into());
    assert_eq!((after, [a, b, rest, pinned].map(allowed)), before);
}

#[test]
fn a_reservation_that_the_units_own_cpuset_cuts_short_is_refused() {
    let _machine = Machine::with("");
    sh("systemd-run --quiet --collect --unit job-bound --property AllowedCPUs=0-5 sleep 600");
    let refusal = try_sh("consolidator register bound --unit job-bound --cpus 3");
    assert!(stderr(&refusal).contains("is not allowed CPUs 6-7"), "{}", stderr(&refusal));
    assert_eq!(allowed(main_pid("job-bound")).to_string(), "0-5");
}

/// Always runnable on this CPU. Its pause instruction lets QEMU's one thread go on to the next CPU.
struct Spinner(u32);

impl Spinner {
    fn on(cpu: usize) -> Self {
        let mut mask = rustix::thread::CpuSet::new();
        mask.set(cpu);
        // SAFETY: the child only spins.
        let pid = unsafe { libc::fork() };
        if pid == 0 {
            loop {
                std::hint::spin_loop();
            }
        }
        rustix::thread::sched_setaffinity(rustix::process::Pid::from_raw(pid), &mask).unwrap();
        Self(pid as u32)
    }
}

impl Drop for Spinner {
    fn drop(&mut self) {
        kill(self.0, Signal::SIGKILL);
        // SAFETY: it is our own child.
        unsafe { libc::waitpid(self.0 as i32, std::ptr::null_mut(), 0) };
    }
}

#[test]
fn nine_pinned_groups_on_four_cpus_are_shuffled_to_within_ten_points_of_the_bound() {
    drop(Machine::with(""));
    let mut sandbox = Sandbox::new();
    sandbox.binary = INSTALLED.into();
    let config = |mode| {
        format!(
            "gate = 'auto'\n[scheduler]\ngamma = '60ms'\nmeter = 'cpu'\nschedule = [['none']]\n{UNHURRIED}[protect]\nshuffle = '{mode}'\n"
        )
    };
    // The test and its commands keep off the CPUs that are measured.
    let mut ours = rustix::thread::CpuSet::new();
    ours.set(0);
    rustix::thread::sched_setaffinity(None, &ours).unwrap();
    sandbox.write("config.toml", config("off"));
    let daemon = sandbox.start("exec taskset -c 4-7 $C daemon --config config.toml");
    sandbox.status_when("the daemon", |status| !status.is_null());
    let spinners = [4, 5, 5, 6, 6, 6, 7, 7, 7].map(Spinner::on);
    spinners.iter().for_each(|job| drop(sandbox.ok(&format!("register job{0} --pid {0}", job.0))));
    let worst = |exposure: &Value| exposure["worst"]["share"].as_f64().unwrap_or(0.0);
    let survey = |mode, done: &dyn Fn(&Value) -> bool| {
        sandbox.write("config.toml", config(mode));
        kill(daemon, Signal::SIGHUP);
        let exposure = within(std::time::Duration::from_secs(600), "the slots", || {
            std::thread::sleep(std::time::Duration::from_secs(2));
            Some(sandbox.status()["exposure"].take()).filter(done)
        });
        note(&format!("{mode}: {} after {} slots", exposure["worst"], exposure["slots"]));
        assert_eq!(exposure["bound"], 0.375);
        exposure
    };
    // The job that has a CPU to itself is seen only from its first switch, so make it have some.
    survey("measure", &|exposure| {
        let mut its = rustix::thread::CpuSet::new();
        its.set(4);
        [its, ours].iter().for_each(|cpu| rustix::thread::sched_setaffinity(None, cpu).unwrap());
        worst(exposure) > 0.9
    });
    let shuffled = survey("on", &|exposure| exposure["slots"].as_u64() >= Some(1000));
    assert!((0.1..0.475).contains(&worst(&shuffled)));
}
