//! Builds jobs from real wrappers at random, disturbs them at random while they take turns, and
//! compares each with the same job run plainly.

use std::time::Duration;

use rand::seq::{IndexedRandom, SliceRandom};
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64Mcg;

use super::support::*;
use crate::sandbox::*;

/// `WRAPPER_SEEDS` in the environment asks for more.
const SEEDS: u64 = 40;
const AT_ONCE: u64 = 4;
/// Each program, and a line in which it runs `NEXT`.
const WRAPPERS: [(&str, &str); 10] = [
    ("timeout", "timeout 600 NEXT"),
    ("script", "script -qec NEXT /dev/null"),
    ("su", "su -s /bin/sh -c NEXT"),
    ("setsid", "setsid -w NEXT"),
    ("nohup", "nohup NEXT </dev/null 2>&1 | cat"),
    ("xargs", "echo x | xargs NEXT"),
    ("make", "echo 'all:;@NEXT' | make -s -f - 2>/dev/null"),
    ("mpirun", "mpirun --allow-run-as-root --mca oob_tcp_if_include lo -q -np 1 NEXT"),
    ("bash", "bash -c 'set -m; NEXT; exit $?'"),
    ("dash", "dash -c 'NEXT & wait $!'"),
];
/// It has no children, so a signal to its whole tree ends nothing that would end it in turn.
const PAYLOAD: &str = r#"#!/usr/bin/perl
$| = 1; $SIG{TERM} = sub { open F, ">saved"; exit 9 };
print "begin\n"; open F, ">job"; print F $$; close F;
select $x, $x, $x, 0.01 until -e "go"; print "end\n"; exit CODE"#;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Blow {
    Suspend,
    Terminate,
    KillDaemon,
    KillDaemonAndGuardian,
    KillKeeper,
    KillLauncher,
    Off,
}

const BLOWS: [Blow; 7] = [
    Blow::Suspend,
    Blow::Terminate,
    Blow::KillDaemon,
    Blow::KillDaemonAndGuardian,
    Blow::KillKeeper,
    Blow::KillLauncher,
    Blow::Off,
];

fn try_one(seed: u64, gates: &[&str], wrappers: &[&str]) {
    let mut random = Pcg64Mcg::seed_from_u64(seed);
    let mut lines = wrappers.to_vec();
    lines.shuffle(&mut random);
    lines.truncate(random.random_range(1..=3));
    let (gate, blow) = (gates.choose(&mut random).unwrap(), BLOWS[seed as usize % BLOWS.len()]);
    let launch = ["run ./0", "exec b -- ./0"].choose(&mut random).unwrap();
    let case = format!("seed {seed}: {launch} under {gate}, {blow:?}, in {lines:?}");

    let mut sandbox = Sandbox::new();
    for (level, line) in lines.iter().enumerate() {
        let replaces = if random.random() && !line.contains('|') { "exec " } else { "" };
        let line = line.replace("NEXT", &format!("./{}", level + 1));
        write_program(&sandbox, &level.to_string(), &format!("#!/bin/sh\n{replaces}{line}"));
    }
    let code = [0, 3].choose(&mut random).unwrap().to_string();
    write_program(&sandbox, &lines.len().to_string(), &PAYLOAD.replace("CODE", &code));
    let plain = sandbox.shell("touch go; ./0 >plain; s=$?; rm go job; exit $s").output().unwrap();
    assert!(sandbox.read("plain").contains("end"), "{case}: {plain:?}");

    let daemon = take_turns(&mut sandbox, gate, "20ms");
    let guardian = sandbox.status()["guardian_pid"].as_u64().unwrap() as u32;
    let (shell, launcher) = start_controlled(&mut sandbox, &format!("$C {launch}"));
    let job = find(&case, || sandbox.read("job").parse::<u32>().ok());
    std::thread::sleep(Duration::from_millis(random.random_range(0..200)));
    match blow {
        Blow::Suspend => {
            kill(launcher, Signal::SIGTSTP);
            until(&case, || state(launcher) == Some('T'));
            std::thread::sleep(Duration::from_millis(random.random_range(0..100)));
            kill(launcher, Signal::SIGCONT);
        }
        Blow::Terminate => kill(launcher, Signal::SIGTERM),
        Blow::KillDaemon => kill(daemon, Signal::SIGKILL),
        Blow::KillDaemonAndGuardian => {
            kill(guardian, Signal::SIGSTOP);
            [daemon, guardian].into_iter().for_each(|pid| kill(pid, Signal::SIGKILL));
        }
        Blow::KillKeeper => kill(named(&sandbox, "cons-keeper")[0], Signal::SIGKILL),
        Blow::KillLauncher => kill(launcher, Signal::SIGKILL),
        Blow::Off => drop(sandbox.ok("off")),
    }
    if blow == Blow::Terminate && launch.starts_with("run") {
        until(&case, || !is_alive(launcher));
        // A wrapper that owns a terminal hangs it up as it ends.
        let is_hung_up = lines.iter().any(|line| line.starts_with("script"));
        assert!(!is_alive(job) && (sandbox.path("saved").exists() || is_hung_up), "{case}");
    }
    std::thread::sleep(Duration::from_millis(random.random_range(0..100)));
    sandbox.write("go", "");
    until(&case, || !is_alive(shell) && !is_alive(job));
    until(&case, || named(&sandbox, "cons-keeper").is_empty());
    let status = sandbox.wait(shell);
    if blow != Blow::Terminate {
        until(&format!("the output of {case}"), || sandbox.read("out") == sandbox.read("plain"));
        assert!(
            blow == Blow::KillLauncher || status == plain.status,
            "{case}: {status}\n{}",
            sandbox.read("err")
        );
    }
    // The idle partner may have been in a pause, and has no launcher to look after it.
    sandbox.cli(if blow == Blow::KillDaemonAndGuardian { "restore" } else { "off" });
    until(&format!("nothing to be stopped in {case}"), || {
        !sandbox.processes().into_iter().any(is_paused)
    });
}

#[test]
fn wrapped_jobs_end_as_they_would_have_whatever_befalls_us() {
    let _machine = own_machine();
    let is_usable = |program: &str| match program {
        "su" if !is_root() => {
            skip("su needs root");
            false
        }
        _ => has(program),
    };
    let wrappers: Vec<&str> =
        WRAPPERS.iter().filter(|(program, _)| is_usable(program)).map(|(_, line)| *line).collect();
    let seeds = std::env::var("WRAPPER_SEEDS").map_or(SEEDS, |count| count.parse().unwrap());
    let (gates, wrappers) = (&gates(), &wrappers);
    std::thread::scope(|scope| {
        for lane in 0..AT_ONCE {
            scope.spawn(move || {
                (lane..seeds)
                    .step_by(AT_ONCE as usize)
                    .for_each(|seed| try_one(seed, gates, wrappers))
            });
        }
    });
}
