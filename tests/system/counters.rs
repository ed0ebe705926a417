//! `stat`, `doctor`'s tests and bundle, and the counter meters. Where there is no PMU, software
//! events stand in for one, under a composed sysfs.

use serde_json::{Value, json};

use crate::sandbox::*;

/// Touches 50,000 pages, in a child.
const TOUCH: &str = "sh -c 'perl -e \"vec(\\$x, 204800000, 8) = 1\"; exit 3'";

fn can_count(sandbox: &Sandbox) -> bool {
    let denied = stderr(&sandbox.cli("stat -- true")).contains("perf_event_open");
    if denied {
        skip("perf is denied");
    }
    !denied
}

/// Makes `$C` run under a sysfs whose `cpu` PMU is the software one. Both its cycles and its
/// instructions are the CPU clock, so IPC is 1, and its cache misses are page faults. Its
/// powercap zones are those in the sandbox, and its CPU is of a make that has no table of events.
fn with_a_composed_pmu() -> Option<Sandbox> {
    let mut sandbox = Sandbox::new();
    let script = format!(
        "#!/bin/sh\nexec unshare -m sh -ec 'd=/sys/bus/event_source/devices; mount -t tmpfs none $d
         mkdir -p $d/cpu/events $d/cpu/format; echo 1 >$d/cpu/type; echo config:0-7 >$d/cpu/format/event
         for e in cpu-cycles=0 instructions=1 cache-misses=2; do echo event=${{e#*=}} >$d/cpu/events/${{e%=*}}; done
         mount --bind $HOME/cpuinfo /proc/cpuinfo
         mount -t tmpfs none /sys/class; ln -s $HOME/powercap /sys/class/powercap
         exec {BINARY} \"$@\"' sh \"$@\"\n"
    );
    if !sandbox.shell("unshare -m true").output().unwrap().status.success() {
        skip("a composed sysfs needs root and a mount namespace");
        return None;
    }
    sandbox.write("cpuinfo", "processor : 0\nvendor_id : Composed\ncpu family : 1\nmodel : 1\n");
    sandbox.write("text", script);
    sandbox.binary = sandbox.copy(sandbox.path("text").to_str().unwrap(), "wrapped");
    sandbox.shell("chmod +x wrapped").status().unwrap();
    let doctor = sandbox.cli("doctor");
    assert!(stdout(&doctor).contains("generic, a proxy"), "{doctor:?}");
    Some(sandbox)
}

#[test]
fn a_commands_counts_agree_with_perf_stat_and_its_status_is_kept() {
    let _machine = share_machine();
    let sandbox = Sandbox::new();
    if !can_count(&sandbox) {
        return;
    }
    assert_eq!(
        sandbox.cli(&format!("stat --json --output ours -- {TOUCH}")).status.code(),
        Some(3)
    );
    let ours: Value = serde_json::from_str(&sandbox.read("ours")).unwrap();
    assert!(ours["cpu_s"].as_f64() > Some(0.0), "{ours}");
    let sampled = sandbox.cli(&format!("stat --json --sample 1ms -- {TOUCH}"));
    let sampled: Value = serde_json::from_slice(&sampled.stdout).unwrap();
    assert!(
        sampled["sampling"]["lost"] == 0 && sampled["sampling"]["enabled_s"].as_f64() > Some(0.0),
        "{sampled}"
    );
    let forks =
        sandbox.ok("stat --json --interval 200ms -- sh -c 'seq 1500 | xargs -P 8 -n 1 true'");
    let faults =
        |line: &str| serde_json::from_str::<Value>(line).unwrap()["page_faults"].as_u64().unwrap();
    assert!(stdout(&forks).lines().map(faults).sum::<u64>() > 1500 * 20, "{forks:?}");
    assert_eq!(sandbox.cli("stat -- ./missing").status.code(), Some(127));
    if sandbox
        .shell(&format!("perf stat -x, -e page-faults -o perfs -- {TOUCH}"))
        .output()
        .unwrap()
        .status
        .code()
        != Some(3)
    {
        return skip("perf is not installed");
    }
    let perfs: f64 =
        sandbox.read("perfs").lines().last().unwrap().split(',').next().unwrap().parse().unwrap();
    assert!(
        perfs > 100.0 && (ours["page_faults"].as_f64().unwrap() / perfs - 1.0).abs() < 0.02,
        "{ours} against {perfs}"
    );
}

#[test]
fn a_pid_and_a_group_are_watched_with_their_children() {
    let _machine = share_machine();
    let mut sandbox = Sandbox::new();
    if !can_count(&sandbox) {
        return;
    }
    let job = sandbox.job("a", &format!("sh -c '{BUSY}' & echo $! >child; wait"));
    sandbox.pid_in("child");
    for subject in [format!("--pid {job}"), "--group a".into()] {
        let csv =
            stdout(&sandbox.ok(&format!("stat {subject} --csv --interval 200ms --duration 700ms")));
        let times = csv.lines().filter(|line| line.contains(",job,cpu_time,"));
        let times: Vec<f64> =
            times.map(|line| line.split(',').nth(3).unwrap().parse().unwrap()).collect();
        assert!(
            csv.starts_with("at_s,scope,metric,value,unit\n") && times.len() >= 2 && times[0] > 0.0,
            "{csv}"
        );
    }
    sandbox.refuses("stat --group b", "there is no group");
    sandbox.refuses("stat --pid 2000000000", "there is no process");
    sandbox.refuses("stat --depth 3 -- true", "--perfmon");
    sandbox.refuses("stat --depth 3 --perfmon nowhere -- true", "nowhere/mapfile.csv");
}

#[test]
fn perf_output_reads_alike_however_it_was_saved() {
    let sandbox = Sandbox::new();
    let counts = [
        ("slots", 1718355823412_u64),
        ("topdown-retiring", 333238633815),
        ("topdown-bad-spec", 1027585489317),
        ("topdown-fe-bound", 11428105361),
        ("topdown-be-bound", 538164217329),
        ("cycles", 5),
    ];
    let clean: String =
        counts.iter().map(|(name, count)| format!("{count},,{name},900,90.00,,\n")).collect();
    for saved in [clean.clone(), format!("\u{feff}{}", clean.replace('\n', "\r\n\r\n"))] {
        sandbox.write("counts", saved);
        let text = stdout(&sandbox.ok("stat --from counts"));
        assert!(
            ["17.4%", "53.8%", "0.6%", "28.2%"].iter().all(|figure| text.contains(figure)),
            "{text}"
        );
    }
    sandbox.refuses("stat --from counts --cpu pentium", "--cpu must be one of");
    sandbox.refuses("stat --from counts --branch nothing", "--branch must be one of");
    sandbox.write("counts", "hello\n");
    sandbox.refuses("stat --from counts", "perf stat -x,");
}

#[test]
fn a_pmu_is_found_in_sysfs_and_counted_and_a_proxy_is_labelled() {
    let _machine = share_machine();
    let Some(sandbox) = with_a_composed_pmu() else { return };
    let output = sandbox.cli(&format!("stat --json -- {TOUCH}"));
    let core = serde_json::from_slice::<Value>(&output.stdout).unwrap()["cores"][0].take();
    assert!(
        (core["topdown"][0]["fraction"].as_f64().unwrap() - 0.25).abs() < 0.01
            && core["proxy"] == true,
        "{core}"
    );
    assert!(core["cache_misses_per_instruction"].as_f64() > Some(0.0), "{core}");
    assert!(stdout(&sandbox.ok("stat -- true")).contains("retiring_proxy"));
    // These counters do not respond as real ones must.
    let test = sandbox.cli("doctor --self-test");
    assert!(test.status.code() == Some(1) && stdout(&test).contains("failed"), "{test:?}");
}

#[test]
fn energy_is_given_by_domain_and_its_split_is_called_an_estimate() {
    let _machine = share_machine();
    let Some(mut sandbox) = with_a_composed_pmu().filter(|_| has_perl_clocks()) else { return };
    // Composed zones that draw 40 W, 30 W of it in the cores, and 10 W of DRAM.
    sandbox.write("zones.pl", r#"use Time::HiRes qw(time sleep); mkdir "powercap"; chdir "powercap"; $began = time;
        sub put { open my $file, ">", "new"; print $file $_[1]; close $file; rename "new", $_[0] }
        %zones = ("0" => ["package-0", 40], "0:0" => ["core", 30], "0:1" => ["dram", 10]);
        for (keys %zones) { $dir = "intel-rapl:$_"; mkdir $dir; put("$dir/name", $zones{$_}[0]); put("$dir/max_energy_range_uj", 1e12) }
        while (1) { put("intel-rapl:$_/energy_uj", int(1e6 * $zones{$_}[1] * (time - $began))) for keys %zones; put("ready", 1); sleep 0.001 }"#);
    sandbox.start("exec perl zones.pl");
    until("the zones", || sandbox.path("powercap/ready").exists());
    let job = sandbox.start(BUSY);
    // On a crowded machine the zones may stand still while they are tried.
    let stat = find("energy", || {
        Some(sandbox.json(&format!("stat --pid {job} --duration 1s")))
            .filter(|stat| stat["energy"] != json!([]))
    });
    let figure = |at: usize, key: &str| stat["energy"][at][key].as_f64().unwrap();
    assert_eq!(
        [0, 1, 2].map(|at| stat["energy"][at]["domain"].clone()),
        ["package-0", "package-0/core", "package-0/dram"]
    );
    assert!(
        (30.0..50.0).contains(&figure(0, "watts"))
            && (figure(0, "joules") / figure(2, "joules") - 4.0).abs() < 0.5,
        "{stat}"
    );
    let estimate = stat["estimated_joules"].as_f64().unwrap();
    assert!(estimate > 0.0 && estimate <= figure(0, "joules") + figure(2, "joules"), "{stat}");
    until("the label", || {
        stdout(&sandbox.ok(&format!("stat --pid {job} --duration 300ms")))
            .contains("an estimate, not a measurement")
    });
}

#[test]
fn the_daemon_samples_counters_by_cgroup_and_by_thread_for_both_meters() {
    let _machine = own_machine();
    let width = std::thread::available_parallelism().unwrap();
    for (gate, meter) in [("freezer", "auto"), ("signal", "auto"), ("freezer", "retiring")] {
        let Some(mut sandbox) = with_a_composed_pmu().filter(|_| gates().contains(&gate)) else {
            return;
        };
        sandbox.daemon(gate, &format!("meter = '{meter}'"));
        for name in ["a", "b"] {
            sandbox.job(name, &format!("exec {BINARY} workload {width} 1000000000"));
        }
        // The retiring fraction takes spinning for work.
        let slots = if meter == "auto" { json!([["a"], ["b"]]) } else { json!([["a", "b"]]) };
        let status = sandbox
            .status_when("a decision", |s| s["phase"] == "enforcing" && s["schedule"] == slots);
        assert!(
            status["sampling"]["counters"] == true
                && status["sampling"]["samples"].as_u64() > Some(100),
            "{status}"
        );
        let useful =
            find("a measurement", || sandbox.json("explain")["trials"][0]["useful_work"].as_f64());
        assert!(meter == "auto" || (useful - 0.25).abs() < 0.03, "{useful}");
    }
}

#[test]
fn the_self_test_passes_or_says_why_not_and_the_bundle_has_no_readings() {
    let _machine = own_machine();
    let sandbox = Sandbox::new();
    for check in sandbox.json("doctor --self-test")["checks"].as_array().unwrap() {
        match check["state"].as_str().unwrap() {
            "skipped" => skip_for_hardware(format!("{}: {}", check["name"], check["detail"])),
            state => assert_eq!(state, "passed", "{check}"),
        }
    }
    sandbox.ok("doctor --bundle saved.json");
    let bundle: pmu::Description = serde_json::from_str(&sandbox.read("saved.json")).unwrap();
    assert!(!bundle.composed && bundle.files.contains_key("sys/devices/system/cpu/online"));
    assert!(!sandbox.read("saved.json").contains("energy_uj"));
}

/// The trace is composed: this test answers each of the scheduler's plans with counters and energy.
#[test]
fn a_replayed_trace_gets_the_partition_of_the_thesis_formula_and_energy_can_change_it() {
    use scheduler::{Event, GroupSpec, Scheduler};
    use std::time::Duration;
    use types::{Cpus, GroupId, Joules, Machine, Reading, Sample};

    // Four groups of half the machine each. By their ids as bits: retiring, and the power of each pair.
    let retiring = |set: u64| match set {
        0b0011 | 0b1100 => 0.60,
        0b0101 | 0b1010 => 0.50,
        _ if set.count_ones() == 1 => 0.70,
        _ => 0.30,
    };
    let sandbox = Sandbox::new();
    for (hungry, best) in [(100.0, [0b0011, 0b1100]), (140.0, [0b0101, 0b1010])] {
        let watts = |set: u64| if [0b0011, 0b1100].contains(&set) { hungry } else { 100.0 };
        // CPU usage is 1 in every candidate, so the score is retiring over power.
        let candidates =
            [vec![0b0011, 0b1100], vec![0b0101, 0b1010], vec![0b1001, 0b0110], vec![0b1111]];
        let score = |slots: &Vec<u64>| {
            slots.iter().map(|s| retiring(*s)).sum::<f64>()
                / slots.iter().map(|s| watts(*s)).sum::<f64>()
        };
        let winner = candidates.iter().max_by(|a, b| score(a).total_cmp(&score(b))).unwrap();
        assert_eq!(*winner, best);

        let settings = json!({"meter": "retiring", "search": "exhaustive", "objective": "efficiency", "grace": "0s"});
        let machine =
            Machine { cpus: (0..4).collect(), capacity: Cpus(4.0), profiles: true, counters: true };
        let mut trace =
            format!("{}\n", json!({"trace_version": 2, "settings": settings, "machine": machine}));
        let (mut scheduler, mut now) =
            (Scheduler::new(serde_json::from_value(settings).unwrap(), machine), Duration::ZERO);
        let mut send = |scheduler: &mut Scheduler, at: Duration, event: Event| {
            let plan = scheduler.step(at, event.clone());
            trace += &format!("{}\n", json!({"at": at, "event": event, "plan": plan}));
        };
        (0..4).for_each(|id| {
            send(
                &mut scheduler,
                now,
                Event::Arrive(GroupId(id), GroupSpec::named(format!("g{id}"))),
            )
        });
        while now < Duration::from_secs(12) {
            let (plan, mut sample) = (scheduler.plan().clone(), Sample::default());
            (sample.window, sample.length, now) = (plan.window, plan.until - now, plan.until);
            let running: Vec<u64> =
                (0..4).filter(|id| !plan.paused.contains(&GroupId(*id))).collect();
            let (set, cpus) =
                (running.iter().map(|id| 1 << id).sum(), (4.0 / running.len() as f64).min(2.0));
            for id in running {
                let mut reading = Reading::default();
                (reading.cpu, reading.retiring) =
                    (sample.length.mul_f64(cpus), Some(retiring(set)));
                reading.wait = Some(sample.length.mul_f64(2.0 - cpus));
                sample.groups.insert(GroupId(id), reading);
            }
            sample.energy = Some(Joules(watts(set) * sample.length.as_secs_f64()));
            send(&mut scheduler, now, Event::Sample(sample));
        }
        let chosen =
            scheduler.view(None).explain().trials.into_iter().find(|trial| trial.chosen).unwrap();
        assert!((chosen.score / score(winner) - 1.0).abs() < 1e-6, "{chosen:?}");
        sandbox.write("trace", trace);
        let names = |set: u64| {
            (0..4).filter(|id| set >> id & 1 == 1).map(|id| format!("g{id}")).collect::<Vec<_>>()
        };
        let replay = sandbox.json("replay trace");
        assert_eq!(
            replay["decisions"].as_array().unwrap().last().unwrap()["schedule"],
            json!(best.map(names))
        );
    }
}
