//! `fit` where there are eight CPUs, and quotas of cgroup v2.

use std::fs;

use crate::machine::*;
use crate::sandbox::*;

fn widths(sandbox: &Sandbox, jobs: &[u32]) -> Vec<u32> {
    let width =
        |pid| fs::read_link(sandbox.path(&format!("width.{pid}"))).ok()?.to_str()?.parse().ok();
    let mut widths: Vec<u32> = jobs.iter().map(|pid| width(pid).unwrap_or(0)).collect();
    widths.sort();
    widths
}

#[test]
fn widths_add_up_to_the_cpus_and_keep_within_a_parents_quota() {
    let (_machine, mut sandbox) = (Machine::with(""), Sandbox::new());
    let job = "env SLOW=1 consolidator fit /payload/blas until end";
    let mut jobs = Vec::new();
    for shares in [&[8][..], &[4, 4], &[2, 3, 3]] {
        jobs.push(sandbox.start(&format!("exec {job}")));
        until(&format!("widths of {shares:?}"), || widths(&sandbox, &jobs) == shares);
    }
    kill(jobs.remove(0), Signal::SIGKILL);
    until("widening", || widths(&sandbox, &jobs) == [4, 4]);
    sandbox.write("end", "");
    assert!(jobs.iter().all(|job| sandbox.wait(*job).success()));

    fs::remove_file(sandbox.path("end")).unwrap();
    sh("systemctl set-property --runtime quota.slice CPUQuota=400%");
    let limited = format!("exec systemd-run --quiet --scope --slice quota.slice {job}");
    let mut jobs = vec![sandbox.start(&limited)];
    until("the quota's width", || widths(&sandbox, &jobs) == [4]);
    // Throttled on a slow emulator, two processes can settle below their equal shares.
    jobs.push(sandbox.start(&limited));
    until("both to keep within the quota", || {
        let widths = widths(&sandbox, &jobs);
        widths[0] > 0 && widths.iter().sum::<u32>() <= 4
    });
    sandbox.end_processes();
    sh("systemctl stop quota.slice; systemctl revert quota.slice");
}

#[test]
fn blas_lapack_and_numpy_give_the_same_outcomes_at_three_widths_or_more() {
    let program = Machine::install();
    let sandbox = Sandbox::new();
    let options = "--peer /payload/blas --widths 3 --limit 300";
    let compare =
        format!("SLOW=1 TMPDIR=$PWD exec python3 /payload/compare.py {program} emulated {options}");
    // Its table goes to the console.
    println!();
    assert!(sandbox.shell(&compare).status().unwrap().success());
}
