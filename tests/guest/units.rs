//! Units as groups, and scopes for the jobs that we launch.

use crate::machine::*;
use crate::sandbox::*;

const AS_USER: &str =
    "setpriv --reuid 1001 --regid 1001 --init-groups env XDG_RUNTIME_DIR=/run/user/1001";

#[test]
fn a_unit_is_followed_through_restarts_and_can_be_stopped_in_a_pause() {
    let _machine = Machine::taking_turns("[['a'], ['b']]");
    let (first, _) = (service("a", TICKING), service("b", TICKING));
    sh(
        "consolidator register a --unit job-a; consolidator register b --cgroup /system.slice/job-b.service",
    );
    until("a pause", || is_paused(first));
    sh("systemctl restart job-a");
    let second = main_pid("job-a");
    assert!(!is_alive(first));
    see_turns(second, 2);
    until("a pause", || is_paused(second));
    sh("systemctl stop job-a");
    until("the group to go", || group(&status(), "a").is_null());

    for (arguments, cause) in [
        ("--unit job-missing", "nothing is running in unit job-missing.service"),
        ("--unit consolidator", "this daemon is in it"),
        ("--unit init.scope", "init or this daemon"),
        ("--unit job-b", "already in a group"),
    ] {
        let output = try_sh(&format!("consolidator register other {arguments}"));
        assert!(output.status.code() == Some(2) && stderr(&output).contains(cause), "{output:?}");
    }
}

#[test]
fn a_launched_job_has_a_delegated_scope_unless_its_unit_has_limits() {
    let _machine = Machine::with("gate = 'auto'");
    let controllers = || sh("cat /sys/fs/cgroup/system.slice/cgroup.subtree_control");
    let before = controllers();
    service("run", &format!("exec consolidator exec free -- sh -c \"{TICKING}\""));
    let job = pid_of("free");
    let scope = cgroup(job).unwrap().parent().unwrap().to_owned();
    let name = scope.file_name().unwrap().to_str().unwrap();
    assert!(
        scope.starts_with("/sys/fs/cgroup/system.slice") && name.ends_with(".scope"),
        "{scope:?}"
    );
    assert_eq!((property(name, "Delegate"), controllers()), ("yes".into(), before));
    // It is not `exec` that passes the stop on.
    kill(main_pid("job-run"), Signal::SIGSTOP);
    sh("systemctl stop --no-block job-run");
    until("the job to end with its service", || !is_alive(job) && !scope.exists());

    sh(
        "systemd-run --quiet --collect --unit job-cron -p KillMode=process sh -c 'consolidator exec spared -- sleep 600 & wait'",
    );
    let spared = pid_of("spared");
    sh("systemctl stop job-cron");
    assert!(is_alive(spared));

    sh(
        "systemd-run --quiet --collect --unit job-bound -p MemoryMax=500M consolidator exec bound -- sleep 600",
    );
    assert!(cgroup(pid_of("bound")).unwrap().ends_with("job-bound.service"));
    assert_eq!(group(&status(), "bound")["gate"], "signal");
}

#[test]
fn a_users_jobs_and_units_join_the_service_and_stay_under_their_own_manager() {
    let _machine = Machine::taking_turns("[['mine'], ['unit']]");
    sh("systemctl start user@1001");
    let launch = format!("{AS_USER} systemd-run --user --quiet");
    sh(&format!(
        "{launch} --unit one consolidator exec mine -- sleep 600; {launch} --unit two sleep 600"
    ));
    sh(&format!("{AS_USER} consolidator register unit --unit two"));
    let jobs = [pid_of("mine"), pid_of("unit")];
    let home = cgroup(jobs[0]).unwrap().display().to_string();
    assert!(home.contains("/user@1001.service/app.slice/consolidator-job-"), "{home}");
    jobs.into_iter().for_each(|job| see_turns(job, 1));

    service("a", TICKING);
    for arguments in [
        "--unit job-a",
        "--cgroup /system.slice/job-a.service",
        "--cgroup /user.slice/user-1001.slice/user@1001.service",
    ] {
        let output = try_sh(&format!("{AS_USER} consolidator register other {arguments}"));
        assert_eq!(output.status.code(), Some(2), "{arguments}: {output:?}");
    }
    sh("systemctl stop user@1001");
}

#[test]
fn limits_on_units_and_launched_jobs_leave_weights_pins_and_others_quotas_as_they_were() {
    let _machine = Machine::with("");
    let bystander = service("bystander", "exec taskset -c 0 sleep 600");
    let [_, batch] = ["web", "batch"].map(|name| service(name, IDLE));
    sh("systemctl set-property --runtime job-batch CPUWeight=20");
    service("run", "exec consolidator exec launched -- sleep 600");
    let launched = pid_of("launched");
    let file = |pid, name| std::fs::read_to_string(cgroup(pid).unwrap().join(name)).unwrap();
    sh("consolidator register batch --unit job-batch
        consolidator register web --unit job-web --slo 1ms --slo-source /run/silent");
    until("the limits", || {
        [batch, launched].iter().all(|pid| {
            file(*pid, "cpuset.cpus") == "0\n" && !file(*pid, "cpu.max").starts_with("max")
        })
    });
    assert_eq!(file(batch, "cpu.weight"), "1\n");
    sh("consolidator unregister launched; systemctl set-property --runtime job-bystander CPUQuota=50%
        consolidator unregister web");
    assert!(
        cgroup(launched).unwrap().to_string_lossy().ends_with(".scope")
            && status()["restore_failures"] == 0
    );
    let now = [file(batch, "cpu.weight"), file(batch, "cpu.idle"), file(bystander, "cpu.max")];
    assert_eq!(now, ["20\n", "0\n", "50000 100000\n"]);
    assert_eq!(
        [bystander, batch, launched].map(|pid| allowed(pid).to_string()),
        ["0", "0-1", "0-1"]
    );
}
