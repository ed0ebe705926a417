//! The decisions that the daemon reaches on real jobs. Speed itself is the benchmark's to show.

use std::os::unix::process::CommandExt;

use serde_json::{Value, json};

use crate::sandbox::*;

fn cpus() -> usize {
    host::cpus("/proc".as_ref()).unwrap().1.0 as usize
}

/// Whether the machine has the CPUs, and if asked the perf, to show contention.
pub fn can_run(perf: bool) -> bool {
    let sampler = || {
        pmu::Sampler::open(
            "/proc".as_ref(),
            &(0..1).collect(),
            std::time::Duration::from_millis(1),
            &[],
        )
    };
    let lack = match perf.then(sampler) {
        _ if cpus() < 2 => Some("it needs two CPUs".to_owned()),
        opened => opened.and_then(Result::err).map(|error| error.to_string()),
    };
    lack.inspect(|lack| skip(lack)).is_none()
}

pub fn barrier() -> String {
    format!("exec $C workload {} 1000000000", cpus())
}

/// As wide as the machine, and content to share it.
fn tolerant() -> String {
    format!("for _ in $(seq {}); do {BUSY} & done; wait", cpus())
}

fn enforced(sandbox: &Sandbox, schedule: Value) -> Value {
    sandbox.status_when(&schedule.to_string(), |s| {
        s["phase"] == "enforcing" && s["schedule"] == schedule
    })
}

#[test]
fn barrier_jobs_take_turns_with_either_search_and_with_or_without_root() {
    let _machine = own_machine();
    if !can_run(true) {
        return;
    }
    for (mut sandbox, search) in
        [(Sandbox::new(), "auto"), (Sandbox::new(), "exhaustive"), (Sandbox::ordinary(), "auto")]
    {
        sandbox.daemon("auto", &format!("search = '{search}'"));
        // Their threads exist before they are registered.
        let jobs = [sandbox.start(&barrier()), sandbox.start(&barrier())];
        for (name, pid) in ["a", "b"].into_iter().zip(jobs) {
            until("threads", || {
                std::fs::read_dir(format!("/proc/{pid}/task")).unwrap().count() > cpus()
            });
            sandbox.ok(&format!("register {name} --pid {pid}"));
        }
        let status = enforced(&sandbox, json!([["a"], ["b"]]));
        assert!(group(&status, "a")["solo_cpus"].is_f64(), "{status:#}");
        // Turns were chosen, so a gain that is reported cannot be a loss.
        assert!(status["gain"]["ratio"].as_f64().is_none_or(|gain| gain > 1.0), "{status:#}");
        let trials = sandbox.json("explain")["trials"].take();
        assert_eq!(
            (&trials[0]["schedule"], &trials[1]["chosen"]),
            (&json!([["a", "b"]]), &json!(true))
        );
        assert!(trials[1]["score"].as_f64() > trials[0]["score"].as_f64());

        let third = sandbox.job("c", &barrier());
        enforced(&sandbox, json!([["a"], ["b"], ["c"]]));
        kill(jobs[0], Signal::SIGKILL);
        kill(third, Signal::SIGKILL);
        sandbox.status_when("the last job to run alone", |status| {
            status["schedule"] == json!([["b"]])
        });
        assert!(!is_paused(jobs[1]));
    }
}

#[test]
fn plain_linux_is_kept_for_jobs_that_share_well_until_they_change_phase() {
    let _machine = own_machine();
    if !can_run(true) {
        return;
    }
    let mut sandbox = Sandbox::new();
    sandbox.daemon("auto", "min_gain = 0.2\nreview = '1h'");
    let phases = format!(
        "for _ in $(seq {}); do while [ ! -e next ]; do :; done & done; wait; {}",
        cpus(),
        barrier()
    );
    sandbox.job("a", &phases);
    sandbox.job("b", &phases);
    assert_eq!(enforced(&sandbox, json!([["a", "b"]]))["gain"], Value::Null);
    assert!(stdout(&sandbox.ok("explain")).contains("plain Linux is kept"));
    sandbox.write("next", "");
    enforced(&sandbox, json!([["a"], ["b"]]));
}

#[test]
fn without_contention_nothing_is_paused_and_outside_load_is_shown() {
    let _machine = own_machine();
    if !can_run(false) {
        return;
    }
    let mut sandbox = Sandbox::new();
    sandbox.daemon("auto", "grace = '0s'");
    sandbox.job("a", BUSY);
    sandbox.job("b", BUSY);
    sandbox.job("c", IDLE);
    sandbox.start(BUSY);
    let ran = |pid| {
        procfs::process::Process::new(pid as i32).unwrap().schedstat().unwrap().sum_exec_runtime
    };
    let status = sandbox.status_when("two seconds of work", |status| {
        ran(pids(status, "a")[0]) > 2_000_000_000
            && status["unregistered_cpus"].as_f64() > Some(0.4)
    });
    assert_eq!((&status["phase"], &status["exploring_s"]), (&json!("observing"), &json!(0.0)));
    assert_eq!(group(&status, "c")["exempt"], "it uses next to no CPU");
    assert_eq!(sandbox.json("explain")["plain_linux_kept"], true);
}

/// Fails `perf_event_open` with EACCES, as Debian's default and Docker's do.
fn deny_perf() -> std::io::Result<()> {
    let step = |code: u32, jf, k| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut steps = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ, 1, libc::SYS_perf_event_open as u32),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ERRNO | libc::EACCES as u32),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    rustix::thread::set_no_new_privs(true)?;
    // SAFETY: the kernel copies the program, which outlives the call.
    match unsafe {
        libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &raw const program)
    } {
        0 => Ok(()),
        _ => Err(std::io::Error::last_os_error()),
    }
}

#[test]
fn with_perf_denied_full_width_jobs_take_turns_and_the_gain_is_unmeasured() {
    let _machine = own_machine();
    if !can_run(false) {
        return;
    }
    let mut sandbox = Sandbox::ordinary();
    let mut run = sandbox.shell(&format!("exec $C run --gate signal '{0}' '{0}' 2>err", barrier()));
    // SAFETY: `deny_perf` makes two system calls and allocates nothing.
    sandbox.adopt(unsafe { run.pre_exec(deny_perf) });
    let status = sandbox.any_status_when("turns", |status| {
        status["phase"] == "enforcing" && status["schedule"] == json!([["job1"], ["job2"]])
    });
    assert_eq!((&status["meter"], &status["gain"]["ratio"]), (&json!("proc"), &Value::Null));
    assert!(status["reason"].to_string().contains("unmeasured"));
    assert!(sandbox.read("err").contains("kernel.perf_event_paranoid=2"));
}

#[test]
fn a_progress_file_overrides_the_meter() {
    let _machine = own_machine();
    if !can_run(false) {
        return;
    }
    // Each counts only while the other's count stands still, which no CPU meter could tell.
    let counter = |own: &str, other: &str| {
        let perl = format!(
            "open COUNT, q(>), q({own}); open BEAT, q(>), q({own}.beat); $n = 0;
             while (1) {{
                 $size = -s q({other}.beat); $quiet = $size == $last ? $quiet + 1 : 0; $last = $size;
                 $n++ if $quiet > 3; syswrite BEAT, 1; syswrite COUNT, qq($n\\n);
                 select undef, undef, undef, 0.003;
             }}"
        );
        format!("perl -e '{perl}' & {}", tolerant())
    };
    let mut sandbox = Sandbox::new();
    sandbox.daemon("auto", "meter = 'cpu'");
    for (name, other) in [("a", "b"), ("b", "a")] {
        let pid = sandbox.start(&counter(name, other));
        sandbox.ok(&format!("register {name} --pid {pid} --progress-file {name}"));
    }
    let status = enforced(&sandbox, json!([["a"], ["b"]]));
    assert_eq!(group(&status, "a")["meter"], "progress");
}

#[test]
fn weights_divide_the_time() {
    let _machine = own_machine();
    if !can_run(false) {
        return;
    }
    let mut sandbox = Sandbox::new();
    sandbox.start(&format!("exec $C run --weight 3 '{0}' '{0}'", tolerant()));
    let share = enforced(&sandbox, json!([["job1"], ["job2"]]))["shares"][0].as_f64().unwrap();
    assert!((0.68..0.82).contains(&share), "{share}");
}

#[test]
fn the_matrix_tells_measured_cells_from_predicted_ones() {
    let _machine = own_machine();
    if !can_run(true) {
        return;
    }
    let mut sandbox = Sandbox::new();
    for name in ["a", "b", "c"] {
        sandbox.job(name, &barrier());
    }
    enforced(&sandbox, json!([["a"], ["b"], ["c"]]));
    let cells = |matrix: &Value| -> Vec<Value> {
        let rows = matrix["cells"].as_array().unwrap().iter();
        rows.flat_map(|row| row.as_array().unwrap())
            .filter(|cell| !cell.is_null())
            .cloned()
            .collect()
    };
    assert!(cells(&sandbox.json("matrix")).iter().any(|cell| cell["measured"] == false));
    assert!(stdout(&sandbox.ok("matrix")).matches('~').count() > 1);
    let matrix = sandbox.json("matrix --measure");
    assert_eq!(cells(&matrix).len(), 6);
    for cell in cells(&matrix) {
        assert!(cell["measured"] == true && cell["slowdown"].as_f64() > Some(1.0), "{matrix:#}");
    }
}

#[test]
fn a_dry_run_reports_contention_and_pauses_nothing() {
    let _machine = own_machine();
    let mut sandbox = Sandbox::new();
    sandbox.daemon("auto", "dry_run = true");
    sandbox.job("a", &tolerant());
    sandbox.job("b", &tolerant());
    let status =
        sandbox.status_when("contention", |status| status["contending"] == json!(["a", "b"]));
    assert!(status["notes"].to_string().contains("cannot know"));
    assert_eq!(status["schedule"], json!([["a", "b"]]));
    sandbox.refuses("matrix --measure", "dry run");
    assert_eq!(sandbox.read("runtime/undo.jsonl").lines().count(), 1);
}

#[test]
fn jobs_pinned_together_are_reported_and_moved_and_moved_back() {
    let _machine = own_machine();
    if !can_run(false) {
        return;
    }
    let first = host::cpus("/proc".as_ref()).unwrap().0.iter().next().unwrap();
    let allowed = |pid: u32| {
        procfs::process::Process::new(pid as i32).unwrap().status().unwrap().cpus_allowed_list
    };
    let home = Some(vec![(first, first)]);
    for spread in [false, true] {
        let mut sandbox = Sandbox::new();
        let daemon = sandbox.daemon("auto", &format!("spread = {spread}"));
        let pinned = format!("exec taskset -c {first} sh -c '{BUSY}'");
        let jobs = [sandbox.job("a", &pinned), sandbox.job("b", &pinned)];
        let note = if spread { "b was moved from" } else { "b is pinned to" };
        sandbox.status_when(note, |status| status["notes"].to_string().contains(note));
        assert_eq!(jobs.map(|pid| allowed(pid) == home), [true, !spread]);
        kill(daemon, Signal::SIGKILL);
        until("the job to be put back", || allowed(jobs[1]) == home);
    }
}

#[test]
fn a_replay_makes_the_recorded_decisions_and_notices_an_edit() {
    let _machine = own_machine();
    let sandbox = Sandbox::new();
    let job = format!("timeout 3 $C workload {} 1000000000; true", cpus());
    sandbox.ok(&format!("run --record trace '{job}' '{job}'"));
    let replay = sandbox.json("replay trace");
    assert_eq!(replay["identical"], true);
    assert!(replay["decisions"].to_string().contains("evaluating"));

    let trace = sandbox.read("trace");
    sandbox.write("saved", format!("\u{feff}{}{{\"at\":", trace.replace('\n', "\r\n\r\n")));
    assert_eq!(sandbox.json("replay saved"), replay);
    sandbox.write("edited", trace.replace("\"150ms\"", "\"100ms\""));
    assert!(stderr(&sandbox.cli("replay edited")).contains("first differs at line"));
    sandbox.write("later", trace.replace("\"trace_version\":6", "\"trace_version\":99"));
    sandbox.refuses("replay later", "version 99");
    sandbox.write("other", "{}\n");
    sandbox.refuses("replay other", "no trace header");
}
