//! An urgent job goes first, or the user is told why it cannot.

use crate::sandbox::*;

fn wide() -> String {
    format!("$C workload {} 1000000000", std::thread::available_parallelism().unwrap())
}

fn cpu_seconds(pid: u32) -> f64 {
    host::threads("/proc".as_ref(), pid).into_iter().map(crate::sandbox::cpu_seconds).sum()
}

#[test]
fn other_work_gives_way_within_its_pause_limit_and_goes_on_afterwards() {
    let _machine = own_machine();
    for launch in ["exec job1 --urgent -- sh -c", "run --urgent"] {
        let mut sandbox = Sandbox::new();
        sandbox.daemon("auto", "max_pause = '500ms'");
        let other = sandbox.job("other", &format!("exec {}", wide()));
        sandbox.status_when("it to be seen", |status| group(status, "other")["exempt"].is_null());
        sandbox.start(&format!("exec $C {launch} 'echo $$ >urgent; exec {}'", wide()));
        let urgent = sandbox.pid_in("urgent");
        until("a pause", || is_paused(other));
        let before = [other, urgent].map(cpu_seconds);
        until("the urgent job to work", || cpu_seconds(urgent) > before[1] + 2.5);
        let (status, got) = (sandbox.status(), cpu_seconds(other) - before[0]);
        assert!(got > 0.0 && got < 0.3, "{got} s: {status}");
        assert!(group(&status, "other")["longest_pause_s"].as_f64().unwrap() <= 0.5);
        assert_eq!(group(&status, "job1")["paused_s"], 0.0);
        kill(urgent, Signal::SIGKILL);
        until("the other to work", || cpu_seconds(other) > before[0] + 0.6);
    }
}

#[test]
fn unregistered_work_that_is_in_the_way_is_named_with_the_remedy() {
    let (_machine, mut sandbox) = (own_machine(), Sandbox::new());
    let hog = sandbox.start(&format!("exec {}", wide()));
    let launcher = sandbox.start(&format!("exec $C exec u --urgent -- {}", wide()));
    let remedy = format!("register other --pid {hog}");
    until("the message", || sandbox.read("err").contains(&remedy));
    kill(launcher, Signal::SIGTERM);
    sandbox.wait(launcher);
    let job = sandbox.start(&format!("exec {}", wide()));
    assert!(stderr(&sandbox.ok(&format!("register u --urgent --pid {job}"))).contains(&remedy));
    sandbox.ok(&remedy);
    until("it to give way", || is_paused(hog));
}
