//! Jobs of a real Slurm, on loopback.

use std::os::unix::fs::PermissionsExt;

use serde_json::json;

use crate::sandbox::*;

struct Cluster(Sandbox);

impl Cluster {
    /// `variables` are for the script that runs it, and `edits` for the shipped config.
    fn start(variables: &str, edits: &str) -> Option<Self> {
        let mut sandbox = Sandbox::public();
        let needs = "PATH=$PATH:/usr/sbin; for program in munged slurmctld slurmd sbatch; do command -v $program || exit; done; unshare --uts true";
        if !is_root() || !sandbox.shell(needs).output().unwrap().status.success() {
            skip("it needs root, munge, slurmctld, slurmd and slurm-client");
            return None;
        }
        for (dir, mode) in [("runtime", 0o711), ("work", 0o777)] {
            std::fs::create_dir(sandbox.path(dir)).unwrap();
            std::fs::set_permissions(sandbox.path(dir), PermissionsExt::from_mode(mode)).unwrap();
        }
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/support/slurm-cluster");
        sandbox.start(&format!("{variables} exec {script} slurm $C '{edits}' >slurm.log 2>&1"));
        sandbox.pid_in("slurm/ready");
        Some(Self(sandbox))
    }

    #[track_caller]
    fn sh(&self, script: &str) -> String {
        let output = self
            .0
            .shell(&format!("cd work; {script}"))
            .env("SLURM_CONF", self.0.path("slurm/slurm.conf"))
            .output()
            .unwrap();
        assert!(output.status.success(), "{script}: {}", stderr(&output));
        stdout(&output).trim().into()
    }

    /// As an ordinary user. Returns the job's id.
    fn submit(&self, options: &str, script: &str) -> String {
        self.sh(&format!("setpriv --reuid {NOBODY} --regid {NOBODY} --clear-groups sbatch --parsable -p shared {options} --wrap '{script}'"))
    }

    fn wait(&self, job: &str, state: &str) {
        until(state, || self.sh(&format!("squeue -h -t all -j {job} -o %T")) == state);
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if std::thread::panicking() {
            println!("{}\n{}", self.0.read("slurm.log"), self.0.status());
        }
    }
}

#[test]
#[ignore = "it starts a Slurm cluster; `tests/run --all` runs it"]
fn jobs_become_groups_and_obey_slurm_and_run_without_the_daemon() {
    let _machine = share_machine();
    let Some(mut cluster) = Cluster::start("", "s/^#TaskProlog/TaskProlog/") else { return };
    let first = cluster.submit("", "echo ran");
    cluster.wait(&first, "COMPLETED");
    assert_eq!(cluster.0.read("work/slurm-1.out"), "ran\n");

    let daemon = cluster
        .0
        .daemon("auto", "schedule = [['slurm:2'], ['slurm:3', 'slurm:4']]\ngamma = '100ms'\n");
    // Slurm may signal `sleep` before its shell, so the loop must outlive a `sleep` that fails.
    let ticking = |name| {
        format!(
            "echo $$ >{name}; trap \"echo clean >{name}.end; exit\" TERM; while :; do sleep 0.05; echo >>{name}.ticks; done"
        )
    };
    cluster.0.write("work/step", ticking("b"));
    let jobs = [cluster.submit("-w n1", &ticking("a")), cluster.submit("-w n1", "srun sh step")];
    let [a, b] = ["work/a", "work/b"].map(|name| cluster.0.pid_in(name));
    let before = cgroup(a);
    [a, b].into_iter().for_each(|pid| see_turns(pid, 5));
    let status = cluster.0.status();
    assert!(pids(&status, "slurm:3").contains(&b) && group(&status, "slurm:2")["user"] == NOBODY);
    assert_eq!(
        (cgroup(a), &status["notes"], cluster.0.read("work/slurm-3.out")),
        (before, &json!([]), String::new())
    );

    let wide = cluster.submit("-N 2", "srun sleep 600");
    let why = find("the reason", || {
        cluster.0.json("explain")["exempt"]["slurm:4"].as_str().map(String::from)
    });
    assert!(why.contains("spans several nodes"), "{why}");

    until("a pause", || is_paused(a));
    cluster.sh(&format!("scontrol suspend {}", jobs[0]));
    // Slurm's SIGSTOP follows its SIGTSTP by two seconds.
    see_turns(b, 20);
    let ticks = cluster.0.read("work/a.ticks");
    see_turns(b, 10);
    assert_eq!((state(a), cluster.0.read("work/a.ticks")), (Some('T'), ticks.clone()));
    cluster.sh(&format!("scontrol resume {}", jobs[0]));
    until("it to go on", || cluster.0.read("work/a.ticks") != ticks);
    assert_eq!(group(&cluster.0.status(), "slurm:4")["paused_s"], 0.0);

    until("a pause", || is_paused(b));
    cluster.sh(&format!("scancel {} {} {wide}", jobs[0], jobs[1]));
    cluster.0.status_when("the groups to leave", |status| status["groups"] == json!([]));
    assert_eq!(["work/a.end", "work/b.end"].map(|name| cluster.0.read(name)), ["clean\n"; 2]);

    kill(daemon, Signal::SIGSTOP);
    let last = cluster.submit("", "echo ran");
    cluster.wait(&last, "COMPLETED");
    until("both nodes to be idle, and neither drained", || {
        cluster.sh("sinfo -h -o %D:%T") == "2:idle"
    });
}

#[test]
#[ignore = "it starts a Slurm cluster; `tests/run --all` runs it"]
fn a_job_of_short_steps_is_no_newcomer_at_each() {
    let (_machine, mut sandbox) = (share_machine(), Sandbox::new());
    sandbox
        .daemon("auto", "schedule = [['slurm:1'], ['slurm:2']]\ngamma = '100ms'\ngrace = '2s'\n");
    let jobs = [1, 2].map(|id| {
        sandbox.start(&format!(
            "export SLURM_JOB_ID={id} SLURM_JOB_NUM_NODES=1 SLURM_TASK_PID=$$
             while $C slurm-task; do sleep 0.1; done"
        ))
    });
    jobs.into_iter().for_each(|job| see_turns(job, 3));
}

#[test]
#[ignore = "it starts a Slurm cluster; `tests/run --all` runs it"]
fn two_nodes_derive_the_same_turns_and_drop_them_when_the_controller_or_the_agent_is_away() {
    let _machine = own_machine();
    if allowed(std::process::id()).len() < 2 {
        return skip_for_hardware("it needs two CPUs");
    }
    let Some(mut cluster) = Cluster::start("APART=1", "") else { return };
    // Its output keeps `srun` busy.
    cluster.0.write("work/rank", "echo $$ >$SLURM_JOB_ID.$SLURMD_NODENAME; while :; do echo; i=0; while [ $i -lt 50 ]; do i=$((i + 1)); done; done");
    let submit =
        "../slurm/on-ctl sbatch -p shared -N 2 -o /dev/null -e %j.err --wrap 'srun sh rank'";
    cluster.sh(&format!("{submit}; {submit}"));
    let ranks =
        ["1.n1", "1.n2", "2.n1", "2.n2"].map(|name| cluster.0.pid_in(&format!("work/{name}")));

    // The jobs began while the daemons were down.
    cluster.0.write("config.toml", "gate = 'auto'\ntrust_clock = true\n");
    let agents = ["n1", "n2"].map(|node| {
        cluster.0.start(&format!("exec slurm/on-{node} $C daemon --config config.toml"));
        cluster.0.start(&format!("exec slurm/on-{node} $C slurm-agent"))
    });
    let status = |node| {
        ask_at(
            &cluster.0.path(&format!("slurm/{node}/runtime/socket")),
            r#"{"version": 1, "request": "status"}"#,
        )["ok"]
            .take()
    };
    let turns = |node| {
        let status = status(node);
        json!([group(&status, "slurm:1")["turn"], group(&status, "slurm:2")["turn"]])
    };
    until("the turns", || {
        ["n1", "n2"].map(turns) == [json!(["1/2", "2/2"]), json!(["1/2", "2/2"])]
    });
    ranks.into_iter().for_each(|rank| see_turns(rank, 3));
    assert_eq!(cluster.0.read("work/1.err"), "");

    let controller = cluster.0.pid_in("slurm/slurmctld.pid");
    for away in [controller, agents[0]] {
        kill(away, Signal::SIGSTOP);
        until("the turns to lapse", || turns("n1") == json!([null, null]));
        assert!(status("n1")["notes"].to_string().contains("the cluster's jobs get no turns"));
        until("the jobs to run", || !is_paused(ranks[0]) && !is_paused(ranks[2]));
        kill(away, Signal::SIGCONT);
        until("the turns to return", || turns("n1") == json!(["1/2", "2/2"]));
    }
}

#[test]
#[ignore = "it starts a Slurm cluster; `tests/run --all` runs it"]
fn with_no_hook_the_agent_finds_each_task_and_one_line_fits_or_calms_it() {
    let _machine = own_machine();
    let Some(mut cluster) = Cluster::start("", "").filter(|_| has_priority_gate()) else { return };
    assert!(cluster.sh("scontrol show config | grep ^TaskProlog").ends_with("(null)"));
    let turns = "schedule = [['slurm:1'], ['slurm:2']]\ngamma = '100ms'\n";
    cluster.0.daemon("priority", turns);
    cluster.0.start("SLURM_CONF=$PWD/slurm/slurm.conf exec $C slurm-agent");
    let task =
        "grep -q libconsolidator /proc/$$/maps && echo $CONSOLIDATOR_FIT >$1.mode; echo $$ >$1";
    cluster.0.write("work/task", format!("{task}; {BUSY}"));
    cluster.0.copy(BINARY, "work/consolidator");
    let jobs = [("a", "fit"), ("b", "fit --calm")].map(|(name, how)| {
        cluster.submit("-w n1", &format!("srun ./consolidator {how} sh task {name}"))
    });
    for (name, mode) in [("work/a", "follow\n"), ("work/b", "calm\n")] {
        let task = cluster.0.pid_in(name);
        see_turns(task, 3);
        assert!(state(task) != Some('T') && cluster.0.read(&format!("{name}.mode")) == mode);
    }
    let group = group(&cluster.0.status(), "slurm:2").clone();
    assert_eq!((&group["gate"], &group["user"]), (&json!("priority"), &json!(NOBODY)));
    cluster.sh(&format!("scancel {}", jobs.join(" ")));
    cluster.0.status_when("the groups to leave", |status| status["groups"] == json!([]));
}

#[test]
fn a_task_in_a_pid_namespace_names_no_process_of_the_nodes() {
    let (_machine, mut sandbox) = (share_machine(), Sandbox::new());
    if !sandbox.shell("unshare --pid --fork true").status().unwrap().success() {
        return skip("it needs a PID namespace");
    }
    sandbox.daemon("signal", "");
    let stranger = sandbox.start(IDLE);
    let hook =
        format!("SLURM_JOB_ID=1 SLURM_TASK_PID={stranger} unshare --pid --fork $C slurm-task");
    let output = sandbox.shell(&hook).output().unwrap();
    assert!(stderr(&output).contains("outside this PID namespace"), "{output:?}");
    assert_eq!(sandbox.status()["groups"], json!([]));
}
