//! The priority gate in cgroups of the shapes that Slurm and the kubelet make. The tests of `slurm` and `kubelet`
//! have the managers themselves.

use std::path::{Path, PathBuf};

use crate::machine::*;
use crate::sandbox::*;

const TOP: &str = "/sys/fs/cgroup/system.slice/job-manager.service";
const POD: &str = "kubepods/pod0f0f";
const STEP: &str = "job_1/step_0/user";

/// Puts a busy process in a new cgroup below the manager's.
fn busy_in(sandbox: &mut Sandbox, path: &str) -> (u32, PathBuf) {
    let (pid, home) = (sandbox.start(BUSY), Path::new(TOP).join(path));
    std::fs::create_dir_all(&home).unwrap();
    let above = Vec::from_iter(home.ancestors().skip(1).take_while(|dir| dir.starts_with(TOP)));
    for dir in above.into_iter().rev() {
        std::fs::write(dir.join("cgroup.subtree_control"), "+cpu +memory").unwrap();
    }
    std::fs::write(home.join("cgroup.procs"), pid.to_string()).unwrap();
    (pid, home)
}

#[test]
fn a_pod_and_a_step_take_turns_where_they_are_and_keep_their_managers_quotas() {
    let turns = "schedule = [['pod'], ['slurm:1']]\ngrace = '0s'\ngamma = '1500ms'";
    let _machine = Machine::with(&format!("[scheduler]\n{turns}\n{UNHURRIED}"));
    sh(&format!(
        "systemd-run --quiet --collect --unit job-manager -p Delegate=yes sleep 600
         cd {TOP}; mkdir main; cat cgroup.procs >main/cgroup.procs"
    ));
    let mut sandbox = Sandbox::new();
    let (pod, container) = busy_in(&mut sandbox, &format!("{POD}/container"));
    let (task, home) = busy_in(&mut sandbox, &format!("{STEP}/task_0"));
    sh(&format!(
        "cd {TOP}/{POD}; echo 150000 >cpu.max; echo 1G >container/memory.max
         consolidator register pod --cgroup {TOP}/{POD}
         SLURM_JOB_ID=1 SLURM_JOB_NUM_NODES=1 SLURM_TASK_PID={task} consolidator slurm-task"
    ));
    [pod, task].into_iter().for_each(|job| see_turns(job, 2));
    assert_eq!([pod, task].map(cgroup), [Some(container), Some(home)]);

    // As when the kubelet resizes the pod.
    let quota = |dir: &str| sh(&format!("cat {TOP}/{dir}/cpu.max"));
    until("a turn", || quota(POD) == "150000 100000");
    until("a pause", || is_paused(pod));
    sh(&format!("echo 120000 100000 >{TOP}/{POD}/cpu.max"));
    see_turns(pod, 1);
    until("a pause", || is_paused(pod));
    sh("systemctl kill --signal KILL consolidator; systemctl stop consolidator");
    assert_eq!([POD, STEP].map(quota), ["120000 100000", "max 100000"]);

    // Slurm would not find the task in a cgroup of ours, and its step may have others.
    let warned = try_sh(&format!(
        "systemctl start consolidator; consolidator unregister slurm:1 || :
        consolidator register part --pid {task}"
    ));
    assert!(stderr(&warned).contains("Slurm would lose sight"), "{warned:?}");
}
