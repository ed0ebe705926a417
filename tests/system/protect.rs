//! Reserved cores, caps, the SLO controller and the pen, on real processes.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use serde_json::Value;
use types::CpuSet;

use crate::sandbox::*;

const QUICK: &str =
    "[protect]\npoll = '50ms'\nfast_loop = '50ms'\nslow_loop = '100ms'\nstale = '500ms'\n";

/// All our CPUs, if there is a core to spare.
fn machine() -> Option<CpuSet> {
    let cpus = allowed(std::process::id());
    let siblings = std::fs::read_to_string(format!(
        "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list",
        cpus.iter().next()?
    ));
    let spare = !cpus.is_within(&siblings.unwrap().parse().unwrap());
    if !spare {
        skip_for_hardware("there is only one core");
    }
    spare.then_some(cpus)
}

fn cgroups(pid: u32) -> String {
    std::fs::read_to_string(format!("/proc/{pid}/cgroup")).unwrap()
}

fn level(status: &Value) -> Option<u64> {
    group(status, "service")["slo"]["level"].as_u64()
}

#[test]
fn a_reserved_core_is_its_groups_alone_until_it_leaves_or_the_daemon_dies() {
    let (_machine, Some(all)) = (share_machine(), machine()) else { return };
    // Root has cpusets, and an ordinary user affinity.
    for mut sandbox in [Sandbox::new(), Sandbox::ordinary()] {
        let daemon = sandbox.daemon("auto", "");
        let last: CpuSet = all.iter().last().into_iter().collect();
        let pinned =
            sandbox.start(&format!("exec taskset -c {last} sh -c 'echo $$ >pinned; {IDLE}'"));
        sandbox.pid_in("pinned");
        sandbox.ok(&format!("register pinned --pid {pinned}"));
        let parent = sandbox.job(
            "parent",
            "until [ -e go ]; do sleep 0.05; done; sleep 600 & echo $! >child; wait",
        );
        let (service, before) = (sandbox.start(IDLE), cgroups(parent));
        let reserve = format!("register service --pid {service} --cpus 1");
        sandbox.refuses(&format!("{reserve}{}", all.len()), "too few cores");
        sandbox.ok(&reserve);
        sandbox.write("go", "");
        let (own, child, late) =
            (allowed(service), sandbox.pid_in("child"), sandbox.job("late", IDLE));
        assert_eq!(group(&sandbox.status(), "service")["share"]["own_cpus"], own.to_string());
        assert!([pinned, parent, child, late].iter().all(|pid| allowed(*pid).shared(&own) == 0));
        assert!(stdout(&sandbox.ok("status")).contains("it has reserved cores"));

        let are_free = || {
            [service, parent, child, late].iter().all(|pid| allowed(*pid) == all)
                && allowed(pinned) == last
        };
        for (release, again) in [("unregister service", reserve.as_str()), ("off", "on")] {
            sandbox.ok(release);
            assert!(are_free(), "after {release}");
            sandbox.ok(again);
            assert_eq!(allowed(parent).shared(&allowed(service)), 0);
        }
        kill(daemon, Signal::SIGKILL);
        until("the guardian to undo it all", || are_free() && cgroups(parent) == before);
        sandbox.wait(daemon);
        sandbox.daemon_again();
        assert_eq!(allowed(parent).shared(&allowed(service)), 0, "after a restart");
    }
}

#[test]
fn the_daemon_keeps_off_a_reserved_core_and_still_counts_it() {
    let (_machine, Some(all)) = (share_machine(), machine()) else { return };
    let mut sandbox = Sandbox::new();
    let (daemon, service) = (sandbox.daemon("auto", QUICK), sandbox.start(IDLE));
    let capacity = sandbox.status()["machine_cpus"].clone();
    sandbox.ok(&format!("register service --pid {service} --cpus 1"));
    let rest = all.without(&allowed(service));
    assert_eq!(allowed(daemon), rest);

    // Reserving looks at the machine anew, and a source's thread starts from the daemon's CPUs.
    let source = sandbox.path("latency").display().to_string();
    sandbox
        .ok(&format!("register service --pid {service} --cpus 1 --slo 1ms --slo-source {source}"));
    assert_eq!(sandbox.status()["machine_cpus"], capacity);
    let threads = || procfs::process::Process::new(daemon as i32).unwrap().tasks().unwrap();
    until("the source to be read from any CPU", || {
        let mut readers = threads().flatten().filter(|t| t.stat().unwrap().comm == "cons-slo");
        readers.any(|reader| allowed(reader.tid as u32) == all)
    });
    sandbox.ok("unregister service");
    assert_eq!(allowed(daemon), all);
}

#[test]
fn a_job_that_pins_itself_while_it_is_held_keeps_that_pinning() {
    let (_machine, Some(all)) = (share_machine(), machine()) else { return };
    let mut sandbox = Sandbox::ordinary();
    sandbox.daemon("auto", "");
    let (job, service) = (sandbox.job("job", IDLE), sandbox.start(IDLE));
    sandbox.ok(&format!("register service --pid {service} --cpus 1"));
    let last = all.iter().last().unwrap();
    sandbox.shell(&format!("taskset -cp {last} {job}")).output().unwrap();
    until("it to be moved off the reserved core", || !allowed(job).contains(last));
    sandbox.ok("unregister service");
    assert_eq!(allowed(job).to_string(), last.to_string());
}

#[test]
fn no_child_that_is_born_as_its_groups_cpus_change_stays_confined() {
    let (_machine, Some(all)) = (own_machine(), machine()) else { return };
    let mut sandbox = Sandbox::ordinary();
    sandbox.daemon("auto", "");
    let service = sandbox.start(IDLE);
    sandbox.ok(&format!("register service --pid {service} --cpus 1"));
    sandbox.job(
        "parent",
        "exec perl -e 'until (-e q(stop)) { fork or last if $n++ < 400; select $x, $x, $x, 0.002 }
         open F, q(>done) if -e q(stop); sleep 600'",
    );
    for _ in 0..20 {
        sandbox.ok("on");
        sandbox.ok("off");
    }
    sandbox.write("stop", "");
    until("the last fork", || sandbox.path("done").exists());
    let confined = sandbox.processes().into_iter().filter(|pid| allowed(*pid) != all);
    assert_eq!(confined.count(), 0);
}

#[test]
fn a_group_and_its_helper_together_keep_to_the_cap() {
    let (_machine, mut sandbox) = (own_machine(), Sandbox::new());
    if !is_root() {
        return skip("a cap needs a cgroup, and so root");
    }
    sandbox.daemon("auto", "");
    // For each request, the helper does twice the work of its client.
    sandbox.shell("mkfifo requests answers").status().unwrap();
    let helper = sandbox.start(
        "exec perl -e '$| = 1; while (<STDIN>) { $n++ for 1..40000; print }' <requests >answers",
    );
    let client = sandbox.start("exec perl -e '$| = 1; do { $n++ for 1..20000; print qq(\\n) } while <STDIN>' >requests <answers");
    let registered =
        sandbox.cli(&format!("register client --pid {client} --cpu-cap 0.3 --helper {helper}"));
    if stderr(&registered).contains("a cap needs a cgroup") {
        return skip(stderr(&registered));
    }
    let spent = |status: &Value| {
        ["own_cpu_s", "offloaded_cpu_s"].map(|key| group(status, "client")[key].as_f64().unwrap())
    };
    sandbox
        .status_when("the first debt to be paid", |status| spent(status).iter().sum::<f64>() > 1.2);
    let used = || [client, helper].map(cpu_seconds).iter().sum::<f64>();
    let (began, before) = (Instant::now(), used());
    // After a stall, the group may spend the half second of its cap that it has saved up. That is
    // over 5% of any time under 10 s.
    until("20 s of its cap", || used() > before + 20.0 * 0.3);
    let rate = (used() - before) / began.elapsed().as_secs_f64();
    assert!((0.285..0.315).contains(&rate), "{rate}");
    let [own, offloaded] = spent(&sandbox.status());
    assert!((1.4..2.6).contains(&(offloaded / own)), "{own} {offloaded}");
}

#[test]
fn a_service_gets_cores_when_it_misses_or_falls_silent_and_returns_them() {
    let (_machine, Some(all)) = (share_machine(), machine()) else { return };
    let mut sandbox = Sandbox::new();
    sandbox.daemon("auto", &format!("schedule = [['service'], ['batch']]\n{QUICK}"));
    let (service, batch) = (sandbox.start(IDLE), sandbox.job("batch", IDLE));
    sandbox.start("while sleep 0.02; do cat say >>latency; done");
    sandbox.ok(&format!("register service --pid {service} --slo 2ms --slo-source latency"));
    assert_eq!(group(&sandbox.status(), "service")["exempt"], "it is latency-critical");
    for (say, protected, note) in [
        ("", true, "stale"),
        ("\u{feff}300us 100\r\n\r\n", false, "has slack"),
        ("5ms 100\n", true, "missed"),
        ("300us 10\n", false, "has slack"),
        ("0.3\n", true, "its last line must be like"),
    ] {
        sandbox.write("say", say);
        sandbox.status_when(say, |status| {
            (level(status) > Some(0)) == protected && status.to_string().contains(note)
        });
        until("the batch's CPUs", || (allowed(batch) != all) == protected);
        assert_eq!(allowed(service), all);
    }
    sandbox.ok(&format!("register service --pid {service} --slo 0s"));
    assert_eq!(
        (&group(&sandbox.status(), "service")["class"], allowed(batch)),
        (&"batch".into(), all)
    );
}

#[test]
fn latency_is_read_from_a_metrics_page_and_by_each_probe() {
    let (_machine, mut sandbox) = (share_machine(), Sandbox::new());
    let (listener, slow) =
        (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(AtomicBool::new(false)));
    let (address, is_slow) = (listener.local_addr().unwrap(), slow.clone());
    std::thread::spawn(move || {
        let (mut quick, mut all) = (0, 0);
        for stream in listener.incoming().flatten() {
            for line in BufReader::new(&stream).lines().map_while(Result::ok) {
                let slow = is_slow.load(Ordering::Relaxed);
                let answer = match line.as_str() {
                    "get consolidator-probe" => "END\r\n".into(),
                    "" => {
                        (quick, all) = (quick + u32::from(!slow), all + 1);
                        let page = format!(
                            "t_bucket{{le=\"0.06\"}} {quick}\nt_bucket{{le=\"+Inf\"}} {all}\n"
                        );
                        format!(
                            "HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{page}",
                            page.len()
                        )
                    }
                    _ => continue,
                };
                std::thread::sleep(Duration::from_millis(if slow { 150 } else { 0 }));
                let _ = (&stream).write_all(answer.as_bytes());
            }
        }
    });
    sandbox.daemon("auto", QUICK);
    let service = sandbox.start(IDLE);
    for source in ["http://@/metrics#t", "http://@/", "memcached://@", "tcp://@"] {
        let source = source.replace('@', &address.to_string());
        sandbox
            .ok(&format!("register service --pid {service} --slo 100ms --slo-source '{source}'"));
        for missing in
            [false, true].into_iter().filter(|missing| !missing || !source.starts_with("tcp"))
        {
            slow.store(missing, Ordering::Relaxed);
            let latency = |status: &Value| group(status, "service")["slo"]["latency_s"].as_f64();
            sandbox.status_when(&source, |status| {
                latency(status).is_some_and(|seconds| (seconds > 0.1) == missing)
            });
        }
        sandbox.ok("unregister service");
    }
}

#[test]
fn a_fork_storm_is_penned_and_the_rest_keep_off_its_core() {
    let (_machine, Some(all)) = (share_machine(), machine()) else { return };
    let mut sandbox = Sandbox::new();
    sandbox.daemon("auto", "[protect]\nplacement = true\nstorm_forks = 10\n");
    let calm = sandbox.job("calm", IDLE);
    assert_eq!(allowed(calm), all);
    let storm = sandbox.job("storm", "while sleep 0.01; do sleep 1 & done");
    until("the pen", || allowed(storm).shared(&allowed(calm)) == 0);
    assert_eq!(group(&sandbox.status(), "storm")["share"]["reasons"][0], "it is forking wildly");
}

#[test]
fn what_cannot_be_given_is_refused() {
    let (_machine, mut sandbox) = (share_machine(), Sandbox::ordinary());
    sandbox.daemon("auto", "");
    let job = sandbox.start(IDLE);
    for (options, cause) in [
        ("--slo 1ms", "slo and slo_source go together"),
        ("--slo 1ms --slo-source https://example/", "slo_source must be"),
        ("--slo 1ms --slo-source tcp://nowhere", "slo_source must be"),
        ("--slo 1ms --slo-source /x --class batch", "of the class latency"),
        ("--cpu-cap NaN", "cpu_cap is NaN"),
        ("--cpus 9000", "cpus is 9000"),
        ("--helper /usr/bin/x", "not a path"),
    ] {
        sandbox.refuses(&format!("register a --pid {job} {options}"), cause);
    }
    if is_root() {
        sandbox.refuses(&format!("register a --pid {job} --cpu-cap 1"), "a cap needs a cgroup");
        // A group that exists keeps what it had, be it a PID's or a rule's.
        let program = sandbox.copy("/bin/sleep", "nap");
        let nap = sandbox.start("exec ./nap 600");
        until("the program", || std::fs::read_link(format!("/proc/{nap}/exe")).unwrap() == program);
        for what in [format!("--pid {job}"), format!("--exe {}", program.display())] {
            sandbox.ok(&format!("register a {what} --weight 2"));
            sandbox.refuses(&format!("register a {what} --weight 3 --cpu-cap 1"), "a cap needs");
            let status = sandbox.status();
            assert_eq!(group(&status, "a")["weight"], 2.0);
            assert!(!status.to_string().contains("a cap needs"), "{status:#}");
            sandbox.ok("unregister a");
        }
    }
    assert_eq!(sandbox.status()["groups"], serde_json::json!([]));
    sandbox.write("bad.toml", "[protect]\n\nlow_load = 0.9\n");
    sandbox.refuses("check-config bad.toml", "line 3, key protect.low_load");
}
