//! The descriptions in `tests/data` that say `composed` were put together from the kernel's source.
//! The vectors there are counts from public perf output, with the figures that perf printed.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::perf_output::from_perf_output;
use super::*;
use crate::stream::Recipe;

fn data(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data").join(name)
}

/// Unpacks a bundle into a procfs and a sysfs, and reads those.
fn cores(bundle: &str) -> Vec<Core> {
    let saved: Description =
        serde_json::from_slice(&fs::read(data(&format!("{bundle}.json"))).unwrap()).unwrap();
    let root = tempfile::tempdir().unwrap();
    for (path, text) in &saved.files {
        fs::create_dir_all(root.path().join(path).parent().unwrap()).unwrap();
        fs::write(root.path().join(path), format!("{text}\n")).unwrap();
    }
    let read = Description::read(&root.path().join("proc"), &root.path().join("sys"));
    assert_eq!(read.files, saved.files);
    Core::all(&read)
}

fn to(depth: u8) -> Focus {
    Focus { depth, branch: None }
}

/// Each event as TYPE:CONFIG, in hexadecimal, with `+CONFIG1` where it has one.
fn attributes(layouts: &[Layout]) -> String {
    let event = |(_, Code { pmu, config }): &(String, Code)| match config {
        [config, 0, 0] => format!("{pmu}:{config:x}"),
        [config, extra, _] => format!("{pmu}:{config:x}+{extra:x}"),
    };
    let group = |layout: &Layout| layout.iter().map(event).collect::<Vec<_>>().join(" ");
    layouts.iter().map(group).collect::<Vec<_>>().join(" | ")
}

fn rates(counts: &[(&str, f64)]) -> Rates {
    counts.iter().map(|(name, count)| (name.to_string(), *count)).collect()
}

#[test]
fn each_family_gets_its_table_its_events_and_its_groups() {
    const METRICS: &str = "4:400 4:412e 4:3c 4:c0 4:8100 4:8300 4:8200 4:8000";
    const PACED: &str = "4:300 4:1a4 4:2c2";
    const ZEN: &str = "4:100001ea0 4:76 4:1000001a0 4:7aa 4:c1 | 4:964 4:76 4:c0 4:1000060a0";
    const N2: &str = "9:11 9:10 9:3a 9:3b 9:3f 9:3e | 9:37 9:11 9:8 9:10 9:3d";
    const ARM_PACED: &str = "1:0 9:11 9:3a 9:3b 9:3f";
    #[rustfmt::skip]
    let families: &[(&str, &[[&str; 3]])] = &[
        ("skylake", &[["skylake", "4:3c 4:100010d 4:10e 4:2c2 | 4:3c 4:19c 4:100010d 4:10e | 4:412e 4:3c 4:c0", "4:300 4:3c 4:2c2"]]),
        ("skylake-smt", &[["skylake-smt", "4:3c 4:23c 4:13c 4:2c2 | 4:120010d | 4:412e 4:3c 4:c0 4:10e | 4:3c 4:19c 4:23c 4:13c", "4:300 4:3c 4:23c 4:13c 4:2c2"]]),
        ("ice-lake", &[["ice-lake", METRICS, PACED]]),
        ("ice-lake-guest", &[["generic", "4:412e 4:3c 4:c0", "4:300 4:3c 4:c0"]]),
        ("sapphire-rapids", &[["golden-cove", METRICS, PACED]]),
        ("alder-lake", &[["gracemont", "8:74 8:73 8:3c 8:71 8:c2 | 8:412e 8:3c 8:c0", "8:300 8:3c 8:c2"], ["golden-cove", METRICS, PACED]]),
        ("sierra-forest", &[["crestmont", "4:74 4:73 4:3c 4:71 4:72 | 4:412e 4:3c 4:c0", "4:300 4:3c 4:72"]]),
        ("lunar-lake", &[["skymont", "10:2a4 10:73 10:3c 10:19c 10:2c2 | 10:412e 10:3c 10:c0", "10:300 10:3c 10:2c2"], ["golden-cove", METRICS, PACED]]),
        ("zen-2", &[["zen-2-3", "4:964 4:76 4:c0 4:c1", "1:0 4:76 4:c1"]]),
        ("zen-3", &[["zen-2-3", "4:964 4:76 4:c0 4:c1", "1:0 4:76 4:c1"]]),
        ("zen-4", &[["zen-4", ZEN, "1:0 4:76 4:c1"]]),
        ("zen-5", &[["zen-5", ZEN, "1:0 4:76 4:c1"]]),
        ("neoverse-n1", &[["generic", "9:37 9:11 9:8", "1:0 9:11 9:8"]]),
        ("neoverse-v1", &[["neoverse-v1", "9:11 9:10 9:3a 9:3b 9:3f 9:3e | 9:37 9:11 9:8 9:3d", ARM_PACED]]),
        ("neoverse-n2-r0p0", &[["neoverse-n2-early", N2, ARM_PACED]]),
        ("neoverse-v2", &[["neoverse-n2-v2", N2, ARM_PACED]]),
        ("firecracker-guest", &[]),
    ];
    for (bundle, expected) in families {
        let found = |core: &Core| {
            let paced = Recipe::of(core, |_| Some(2.0)).unwrap().layout;
            [
                core.tree.table.name.clone(),
                attributes(&core.layouts(&to(1), &[], &[])),
                attributes(&[paced]),
            ]
        };
        assert_eq!(cores(bundle).iter().map(found).collect::<Vec<_>>(), *expected, "{bundle}");
    }
}

/// The ranges are those of `bsp_init_amd` in the kernel's `arch/x86/kernel/cpu/amd.c`.
#[test]
fn amds_models_get_their_generations_table() {
    let saved: Description =
        serde_json::from_slice(&fs::read(data("zen-4.json")).unwrap()).unwrap();
    for (family, model, table) in [
        (0x17, 0x31, "zen-2-3"),
        (0x17, 0x50, "generic"),
        (0x19, 0x11, "zen-4"),
        (0x19, 0x30, "zen-2-3"),
        (0x1a, 0xd7, "zen-5"),
        (0x1a, 0xd8, "zen-6"),
    ] {
        let mut description = saved.clone();
        let cpuinfo =
            format!("vendor_id\t: AuthenticAMD\ncpu family\t: {family}\nmodel\t\t: {model}");
        description.files.insert("proc/cpuinfo".into(), cpuinfo);
        assert_eq!(Core::all(&description)[0].tree.table.name, table, "{family:x} {model:x}");
    }
}

#[test]
fn depth_and_branch_limit_what_is_opened() {
    let open = |bundle, depth, branch: Option<&str>| {
        attributes(&cores(bundle)[0].layouts(
            &Focus { depth, branch: branch.map(Into::into) },
            &[],
            &[],
        ))
    };
    assert_eq!(
        open("sapphire-rapids", 2, Some("backend_bound")),
        "4:400 4:8100 4:8300 4:8200 4:8700 4:8000"
    );
    assert_eq!(open("zen-5", 2, Some("fetch_latency")), "4:76 4:1080001a0 4:1000001a0");
    assert_eq!(open("zen-4", 1, Some("retiring")), "4:76 4:c1");
    assert_eq!(open("ice-lake", 2, None), open("ice-lake", 1, None));
}

#[test]
fn every_vector_gives_the_figures_that_perf_printed() {
    let mut figures = 0;
    for line in fs::read_to_string(data("vectors.jsonl")).unwrap().lines() {
        let vector: Value = serde_json::from_str(line).unwrap();
        let bundle = match (vector["cpu_kind"].as_str().unwrap(), vector["width"].as_u64().unwrap())
        {
            ("intel-skylake", _) => "skylake",
            ("intel-skylake-smt", _) => "skylake-smt",
            ("intel-perf-metrics", 5) => "ice-lake",
            ("intel-perf-metrics", 6) => "sapphire-rapids",
            ("amd-zen", 6) => "zen-4",
            other => panic!("{other:?}"),
        };
        let groups = vector["groups"].as_array().unwrap().iter();
        let groups: Vec<Rates> =
            groups.map(|group| serde_json::from_value(group["counts"].clone()).unwrap()).collect();
        let analysis = cores(bundle)[0].analyse(&to(2), &groups);
        let scale = if vector["printed_unit"] == "percent" { 100.0 } else { 1.0 };
        let decimals = vector["printed_decimals"].as_u64().unwrap() as usize;
        for (name, printed) in vector["printed"].as_object().unwrap() {
            let ours = analysis
                .topdown
                .iter()
                .find(|share| share.name == *name)
                .unwrap()
                .fraction
                .unwrap();
            assert_eq!(
                format!("{:.decimals$}", ours * scale),
                format!("{:.decimals$}", printed.as_f64().unwrap()),
                "{name} of {}",
                vector["name"]
            );
            figures += 1;
        }
    }
    assert_eq!(figures, 29);
}

#[test]
fn the_early_n2_is_corrected_and_arms_level_1_adds_up() {
    let level_1 = |bundle, stalled: f64| {
        let counts = [
            ("cycles", 100.0),
            ("op_retired", 90.0),
            ("op_spec", 100.0),
            ("mispredicts", 1.0),
            ("stall_slot_backend", 200.0),
        ];
        let stalls = [("stall_slot", 200.0 + stalled), ("stall_slot_frontend", stalled)];
        let analysis = cores(bundle)[0].analyse(&to(1), &[rates(&counts), rates(&stalls)]);
        analysis
            .topdown
            .iter()
            .map(|share| (share.fraction.unwrap() * 1e3).round())
            .collect::<Vec<_>>()
    };
    assert_eq!(level_1("neoverse-n2-r0p0", 150.0), [450.0, 90.0, 90.0, 370.0]);
    assert_eq!(level_1("neoverse-v1", 200.0), [450.0, 90.0, 210.0, 250.0]);
    assert_eq!(level_1("neoverse-v2", 200.0), [450.0, 90.0, 240.0, 220.0]);
}

/// On files composed in the form of Intel's.
#[test]
fn drilling_down_opens_only_the_branches_that_matter() {
    let dir = tempfile::tempdir().unwrap();
    let write = |name: &str, text: String| fs::write(dir.path().join(name), text).unwrap();
    write("mapfile.csv", "\u{feff}Family-model,Version,Filename,EventType\r\nGenuineIntel-6-8F-[0-7],V1,/other.json,core,,,\r\nGenuineIntel-6-8F,V1,/events.json,core,,,\r\n\r\nGenuineIntel-6-8F,V1,/metrics.json,metrics,,,\r\n".into());
    write("events.json", json!({"Events": [
        {"EventName": "STALLS", "EventCode": "0x47", "UMask": "0x09", "CounterMask": "9"},
        {"EventName": "REMOTE", "EventCode": "0x2A,0x2B", "UMask": "0x01", "MSRIndex": "0x1a6,0x1a7", "MSRValue": "0x10001"},
        {"EventName": "FETCH", "EventCode": "0x80", "UMask": "0x04"},
    ]}).to_string());
    let metric = |name: &str, level: u8, parent: &str, event: &str| {
        json!({
            "MetricName": name, "Level": level, "ParentCategory": parent, "Formula": "100 * ( a / ( b / 2 if smt_on else c ) )",
            "Events": [{"Name": event, "Alias": "a"}, {"Name": "CPU_CLK_UNHALTED.THREAD", "Alias": "b"}, {"Name": "UNKNOWN", "Alias": "c"}],
            "Constants": [{"Name": "HYPERTHREADING_ON", "Alias": "smt_on"}],
        })
    };
    write(
        "metrics.json",
        json!({"Metrics": [
            metric("MEM_Latency", 4, "DRAM_Bound", "REMOTE"),
            metric("DRAM_Bound", 3, "Memory_Bound", "STALLS"),
            metric("Needs_PEBS", 3, "Memory_Bound", "STALLS:retire_latency"),
            metric("ICache_Misses", 3, "Fetch_Latency", "FETCH:c1:e1"),
        ]})
        .to_string(),
    );
    let mut core = cores("sapphire-rapids").remove(0);
    assert_eq!(core.deepen(dir.path()).unwrap(), ["needs_pebs"]);

    let top = core.layouts(&to(4), &[], &[]);
    assert_eq!(
        attributes(&top),
        "4:400 4:412e 4:3c 4:c0 4:8100 4:8300 4:8500 4:8200 4:8600 4:8400 4:8700 4:8000"
    );
    let level_1 = [
        ("topdown_retiring", 20.0),
        ("topdown_bad_spec", 5.0),
        ("topdown_fe_bound", 5.0),
        ("topdown_be_bound", 70.0),
    ];
    let mut counts =
        vec![rates(&level_1), rates(&[("topdown_mem_bound", 60.0), ("topdown_fetch_lat", 4.0)])];
    let third = core.layouts(&to(4), &[&top[0]], &counts);
    assert_eq!(attributes(&third), "4:9000947 4:3c");
    counts.push(rates(&[("STALLS", 25.0), ("cycles", 100.0)]));
    assert_eq!(attributes(&core.layouts(&to(3), &[&top[0], &third[0]], &counts)), "");
    assert_eq!(
        attributes(&core.layouts(&to(4), &[&top[0], &third[0]], &counts)),
        "4:12a+10001 4:3c"
    );
    let shares = core.analyse(&to(4), &counts).topdown;
    let at = shares.iter().position(|share| share.name == "memory_bound").unwrap();
    assert_eq!(
        (&*shares[at + 1].name, shares[at + 1].fraction, shares[at + 2].fraction),
        ("dram_bound", Some(0.5), None)
    );

    let named = Focus { depth: 3, branch: Some("fetch_latency".into()) };
    assert_eq!(attributes(&core.layouts(&named, &[&top[0]], &counts)), "4:1040480 4:3c");
    write("metrics.json", "{".into());
    assert!(core.deepen(dir.path()).unwrap_err().contains("metrics.json"));
}

#[test]
fn perf_output_is_paired_by_group_and_added_up_over_intervals() {
    let first = |text: &str, named| {
        from_perf_output(text, named, None, &[], &to(1)).map(|mut all| all.remove(0))
    };
    let zen = "# started on a day\n\n100,,ls_not_halted_cyc,50,50.00,,\n300,,ex_ret_ops,50,50.00,,\n\
               200,,ls_not_halted_cyc:u,51,50.00,,\n120,,cpu/de_no_dispatch_per_slot.backend_stalls/u,51,50.00,,\n\
               7,,cpu/event=0xc0,umask=0/,51,50.00,,\n<not counted>,,de_src_op_disp.all,0,0.00,,\n";
    assert!(first(zen, None).unwrap_err().contains("one of zen-4, zen-5"));
    let fractions = |analysis: Analysis| {
        analysis.topdown.iter().map(|share| share.fraction).collect::<Vec<_>>()
    };
    assert_eq!(
        fractions(first(zen, Some("zen-4")).unwrap()),
        [Some(0.5), None, None, Some(0.1), None]
    );

    let hybrid =
        [("cpu_core", "slots", 600), ("cpu_atom", "cycles", 100)].map(|(pmu, base, count)| {
            let events = [
                (base, count),
                ("topdown-retiring", 300),
                ("topdown-bad-spec", 100),
                ("topdown-fe-bound", 50),
                ("topdown-be-bound", 150),
            ];
            events.map(|(event, count)| format!("{count},,{pmu}/{event}/,9,100.00,,\n")).concat()
        });
    let both = from_perf_output(&hybrid.concat(), Some("gracemont"), None, &[], &to(1)).unwrap();
    assert_eq!(
        both.iter().map(|core| core.topdown[0].fraction).collect::<Vec<_>>(),
        [Some(0.6), Some(0.5)]
    );

    let intervals = "1.0,CPU0,100,,cycles,9,100.00,,\n1.0,CPU0,50,,instructions,9,100.00,0.5,insn per cycle\n\
                     2.0,CPU0,100,,cycles,8,100.00,,\n2.0,CPU0,350,,instructions,8,100.00,,\n";
    let generic = first(intervals, None).unwrap();
    assert_eq!(
        (generic.ipc, generic.proxy, fractions(generic.clone())),
        (Some(2.0), true, vec![Some(0.5)])
    );
    for text in ["", "hello, world", "<not supported>,,cycles,0,100.00,,"] {
        assert!(first(text, None).is_err(), "{text}");
    }
}
