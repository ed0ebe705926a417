//! Several users, and one daemon of root's.

use std::process::Output;

use serde_json::{Value, json};

use crate::sandbox::*;

const ONE: &str = "setpriv --reuid 60001 --regid 60001 --clear-groups";
const TWO: &str = "setpriv --reuid 60002 --regid 60002 --clear-groups";
/// In the admin group, which is not its primary one.
const ADMIN: &str = "setpriv --reuid 60003 --regid 60003 --groups 65534";

fn service(settings: &str) -> Option<Sandbox> {
    if !is_root() {
        skip("acting as several users needs root");
        return None;
    }
    let mut sandbox = Sandbox::public();
    let admins = nix::unistd::Group::from_gid(NOBODY.into()).unwrap().unwrap().name;
    sandbox.write(
        "config.toml",
        format!("gate = 'auto'\nadmin_group = '{admins}'\n[scheduler]\n{settings}"),
    );
    sandbox.daemon_again();
    Some(sandbox)
}

fn cli(sandbox: &Sandbox, user: &str, arguments: &str) -> Output {
    sandbox.shell(&format!("exec {user} $C {arguments}")).output().unwrap()
}

#[track_caller]
fn ok(sandbox: &Sandbox, user: &str, arguments: &str) -> String {
    let output = cli(sandbox, user, arguments);
    assert!(output.status.success(), "{arguments}: {}", stderr(&output));
    stdout(&output)
}

#[track_caller]
fn refuses(sandbox: &Sandbox, user: &str, arguments: &str, cause: &str) {
    let output = cli(sandbox, user, arguments);
    assert!(
        output.status.code() == Some(2) && stderr(&output).contains(cause),
        "{arguments}: {output:?}"
    );
}

fn start(sandbox: &mut Sandbox, user: &str, command: &str) -> u32 {
    let pid = sandbox.start(&format!("exec {user} {command}"));
    let uid = || procfs::process::Process::new(pid as i32).unwrap().status().unwrap().ruid;
    until("the job to change user", || uid() != 0);
    pid
}

#[test]
fn users_register_see_and_remove_only_their_own_and_admins_do_all() {
    let _machine = share_machine();
    let Some(mut sandbox) =
        service("schedule = [['first'], ['second']]\ngrace = '0s'\ngamma = '60ms'")
    else {
        return;
    };
    let [one, two, spare] = [ONE, TWO, ONE].map(|user| start(&mut sandbox, user, "sleep 600"));
    refuses(&sandbox, ONE, &format!("register first --pid {two}"), "belongs to another user");
    ok(&sandbox, ONE, &format!("register first --pid {one}"));
    refuses(&sandbox, TWO, &format!("register first --pid {two}"), "in use by someone else");
    ok(&sandbox, TWO, &format!("register second --pid {two}"));
    [one, two].into_iter().for_each(|job| see_turns(job, 1));

    for report in
        ["status", "explain", "matrix", "status --json", "explain --json", "matrix --json"]
    {
        let seen = ok(&sandbox, ONE, report);
        assert!(!seen.replace("per second", "").contains("second"), "{seen}");
    }
    let seen: Value = serde_json::from_str(&ok(&sandbox, ONE, "status --json")).unwrap();
    assert_eq!((&seen["schedule"], pids(&seen, "first")), (&json!([["first"], []]), vec![one]));
    refuses(&sandbox, ONE, "unregister second", "there is no group");
    refuses(&sandbox, ONE, "off", "root and admin_group");
    refuses(&sandbox, ONE, "matrix --measure", "root and admin_group");

    ok(&sandbox, ADMIN, &format!("register third --pid {spare}"));
    assert!(ok(&sandbox, ONE, "status").contains("third"));
    refuses(&sandbox, ONE, "unregister third", "registered by an operator");
    assert!(ok(&sandbox, ADMIN, "status").contains("first,third / second,third"));
    ["off", "unregister second", "unregister third"]
        .iter()
        .for_each(|request| drop(ok(&sandbox, ADMIN, request)));
    ok(&sandbox, ONE, "unregister first");
    assert_eq!(sandbox.status()["groups"], json!([]));
}

#[test]
fn a_users_rule_and_progress_file_reach_nothing_of_anothers() {
    let _machine = share_machine();
    let Some(mut sandbox) = service("") else { return };
    sandbox.copy("/bin/sleep", "solver");
    sandbox.write("roots", "7\n");
    start(&mut sandbox, TWO, "./solver 600");
    ok(&sandbox, ONE, "register a --exe ./solver --progress-file roots");
    let own = start(&mut sandbox, ONE, "./solver 600");
    let status =
        sandbox.status_when("a reading", |status| !group(status, "a")["demand_cpus"].is_null());
    assert_eq!(pids(&status, "a"), [own]);
    assert!(status["notes"].to_string().contains("has written no number"), "{status}");
    std::os::unix::fs::chown(sandbox.path("roots"), Some(60001), None).unwrap();
    sandbox.status_when("the count", |status| {
        !status["notes"].to_string().contains("has written no number")
    });
}

#[test]
fn a_process_that_becomes_another_users_is_not_paused_for_the_first() {
    let _machine = share_machine();
    let Some(mut sandbox) = service(TURNS) else { return };
    // As under sudo: its real uid is the user's at first, and it keeps the right to be root.
    let script = "$< = 60001; sleep 1 until -e q(go); $< = 0; sleep 600";
    let job = start(&mut sandbox, "", &format!("perl -e '{script}'"));
    ok(&sandbox, ONE, &format!("register a --pid {job}"));
    sandbox.job("b", IDLE);
    see_turns(job, 1);
    sandbox.write("go", "");
    sandbox.status_when("the refusal", |status| {
        group(status, "a")["exempt"].to_string().contains("another user")
    });
    assert!(!is_paused(job));
}

#[test]
fn one_user_cannot_take_all_connections_or_requests() {
    let _machine = share_machine();
    let Some(sandbox) = service("") else { return };
    let client = |script: &str| {
        let open = "sub call { IO::Socket::UNIX->new(Peer => q(runtime/socket)) or die $! } $SIG{PIPE} = q(IGNORE)";
        let ask = r#"sub ask { my $s = shift; print $s qq({"version":1,"request":"status"}\n); scalar <$s> }"#;
        let perl = format!("{ONE} perl -MIO::Socket::UNIX -e '{open}; {ask} {script}'");
        stdout(&sandbox.shell(&perl).output().unwrap())
    };
    let crowd = client("@all = map { call } 1..256; print ask($all[-1]) =~ /\"ok\"/, ask(call)");
    assert!(crowd.starts_with('1') && crowd.contains("at most 256 connections"), "{crowd}");
    until("those to be closed", || cli(&sandbox, ONE, "status").status.success());
    let flood = client("$s = call; for (1..100000) { $_ = ask($s); print, last if /^{\"refused/ }");
    assert!(flood.contains("requests a second"), "{flood}");
    ok(&sandbox, TWO, "status");
}

#[test]
fn weights_and_many_groups_gain_no_cpu_from_another_user() {
    let _machine = own_machine();
    let Some(mut sandbox) = service("") else { return };
    let width = std::thread::available_parallelism().unwrap();
    for (user, name, weight) in
        [(ONE, "a1", 100), (ONE, "a2", 100), (ONE, "a3", 100), (TWO, "b", 1)]
    {
        let job = start(&mut sandbox, user, &format!("$C workload {width} 1000000000"));
        ok(&sandbox, user, &format!("register {name} --pid {job} --weight {weight}"));
    }
    let status = sandbox.status_when("turns", |status| {
        status["phase"] == "enforcing" && status["schedule"].as_array().unwrap().len() == 4
    });
    assert!(status["shares"][3].as_f64().unwrap() > 0.4, "{status:#}");
}

#[test]
fn an_operators_rule_puts_no_users_job_at_risk_of_a_hangup() {
    let _machine = share_machine();
    let Some(mut sandbox) = service("") else { return };
    sandbox.copy("/bin/sleep", "solver");
    sandbox.write("config.toml", "gate = 'signal'\nscheduler.max_pause = '1s'");
    kill(sandbox.status()["daemon_pid"].as_u64().unwrap() as u32, Signal::SIGHUP);
    sandbox.status_when("the reload", |status| status["max_pause_s"] == 1.0);
    sandbox.ok("register a --exe ./solver");
    // With job control, as in a terminal.
    start(&mut sandbox, ONE, "bash -c 'set -m; ./solver 600 & nohup ./solver 600 & echo $!; wait'");
    let immune = sandbox.pid_in("out");
    let status = sandbox.status_when("both verdicts", |status| {
        !pids(status, "a").is_empty() && status["notes"].to_string().contains("would be hung up")
    });
    assert_eq!(pids(&status, "a"), [immune]);
}
