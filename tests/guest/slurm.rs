//! Slurm with its cgroup plugins, beside the installed service and the agent's unit.

use std::fs;

use crate::machine::*;
use crate::sandbox::*;

const CLUSTER: &str = "ClusterName=test
SlurmctldHost=localhost
SlurmUser=slurm
StateSaveLocation=/var/lib/slurm/slurmctld
SlurmdSpoolDir=/var/lib/slurm/slurmd
ProctrackType=proctrack/cgroup
TaskPlugin=task/cgroup,task/affinity
JobAcctGatherType=jobacct_gather/cgroup
MailProg=/bin/true
MessageTimeout=60
SlurmdParameters=config_overrides
NodeName=localhost CPUs=2 RealMemory=1800
";

fn submit(name: &str) -> u32 {
    let script = format!(
        "echo $$ >{name}; trap 'echo clean >{name}.end; exit' TERM; while :; do for i in $(seq 999); do :; done; echo >>{name}.ticks; done"
    );
    fs::write(format!("/home/user1/{name}.sh"), script).unwrap();
    sh(&format!(
        "cd /home/user1; setpriv --reuid 1001 --regid 1001 --clear-groups sbatch -p shared -c 2 --wrap 'srun sh {name}.sh'"
    ));
    find("the job", || read(name).trim().parse().ok())
}

fn read(name: &str) -> String {
    fs::read_to_string(format!("/home/user1/{name}")).unwrap_or_default()
}

#[test]
fn jobs_take_turns_in_slurms_cgroups_and_the_agent_picks_up_one_that_was_missed() {
    let turns = "schedule = [['slurm:1'], ['slurm:2']]\ngrace = '0s'\ngamma = '1500ms'";
    let _machine = Machine::with(&format!("[scheduler]\n{turns}\n{UNHURRIED}"));
    let shipped = fs::read_to_string("/usr/share/consolidator/slurm/consolidator.conf").unwrap();
    fs::write("/etc/slurm/slurm.conf", format!("{CLUSTER}{shipped}")).unwrap();
    fs::write("/etc/slurm/cgroup.conf", "ConstrainCores=yes\nConstrainRAMSpace=yes\n").unwrap();
    sh("hostname localhost; echo 127.0.0.1 localhost >/etc/hosts; ip link set lo up
        ip address add 10.0.0.1/32 dev lo; systemctl stop consolidator; systemctl start munge slurmctld slurmd");
    until("the node", || stdout(&try_sh("sinfo -h -o %T")).trim() == "idle");

    let a = submit("a");
    let home = cgroup(a).unwrap();
    assert!(home.to_string_lossy().contains("slurmstepd.scope/job_1/"), "{home:?}");
    sh("systemctl start consolidator; systemctl enable --now consolidator-slurm");
    until("the missed job", || pids(&status(), "slurm:1").contains(&a));
    let b = submit("b");
    [a, b].into_iter().for_each(|job| see_turns(job, 2));
    assert_eq!((cgroup(a), &group(&status(), "slurm:2")["user"]), (Some(home), &1001.into()));
    assert_eq!(group(&status(), "slurm:2")["gate"], "priority");
    assert_eq!(read("slurm-1.out") + &read("slurm-2.out"), "");

    // With these plugins Slurm suspends a job by the freezer, and our turns must not undo that.
    until("a pause", || is_paused(a));
    sh("scontrol suspend 1");
    see_turns(b, 3);
    let ticks = read("a.ticks");
    see_turns(b, 2);
    assert_eq!(read("a.ticks"), ticks);
    sh("scontrol resume 1");
    until("it to go on", || read("a.ticks") != ticks);

    until("a pause", || is_paused(b));
    sh("scancel 1 2");
    until("the groups to leave", || status()["groups"] == serde_json::json!([]));
    assert_eq!([read("a.end"), read("b.end")], ["clean\n"; 2]);
    until("the node to be idle, and not drained", || sh("sinfo -h -o %T") == "idle");
    until("Slurm to remove its cgroups", || sh("find /sys/fs/cgroup -name 'job_*'").is_empty());
    assert_eq!(property("consolidator-slurm", "NRestarts"), "0");
    sh("systemctl stop consolidator-slurm slurmd slurmctld");
}
