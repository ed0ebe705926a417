//! `experiment` on commands of the host: results, resuming, faults, and the report in a browser.

use std::os::unix::process::ExitStatusExt;
use std::path::Path;

use serde_json::{Value, json};

use crate::sandbox::*;

const BRISK: &str = "repeats = 1\ncool_down = '0s'\n";
const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");

fn workload(name: &str, command: &str) -> String {
    format!("[[workload]]\nname = '{name}'\ncommand = '''{command}'''\n")
}

fn strategies(names: &[&str]) -> String {
    names.iter().map(|name| format!("[[strategy]]\nname = '{name}'\n")).collect()
}

pub fn saved(sandbox: &Sandbox) -> Vec<Value> {
    let files = std::fs::read_dir(sandbox.path("e-results/trials")).into_iter().flatten();
    let mut files: Vec<_> = files.map(|entry| entry.unwrap().path()).collect();
    files.retain(|file| file.extension().unwrap() == "json");
    files.sort();
    files
        .iter()
        .map(|file| serde_json::from_slice(&std::fs::read(file).unwrap()).unwrap())
        .collect()
}

/// The CPU time that a trial's runs would have taken alone, as a part of the machine.
fn true_throughput(trial: &Value, all: &[Value]) -> f64 {
    let number = |value: &Value| value.as_f64().unwrap();
    let cpus = |job: &Value| {
        let is_alone = |other: &&Value| other["trial"]["workloads"] == json!([job["workload"]]);
        let alone = &all.iter().find(is_alone).unwrap()["jobs"][0];
        let each_run = number(&alone["cpus"]) * number(&alone["seconds"]) / number(&alone["runs"]);
        each_run * number(&job["runs"]) / number(&job["seconds"])
    };
    let jobs = trial["jobs"].as_array().unwrap();
    jobs.iter().map(cpus).sum::<f64>() / number(&trial["machine"]["cpus"])
}

/// The page as Chromium has built it, with no way to reach any network.
fn in_a_browser(sandbox: &Sandbox, page: &str) -> Option<String> {
    let mut browser = sandbox.command("chromium");
    browser
        .args("--headless --disable-gpu --disable-quic --no-first-run --disable-sync".split(' '));
    browser.args(["--disable-background-networking", "--disable-component-update"]);
    browser.args(["--host-resolver-rules=MAP * ~NOTFOUND", "--user-data-dir=profile"]);
    browser
        .args(["--enable-logging=stderr", "--dump-dom"])
        .args(is_root().then_some("--no-sandbox"));
    let Ok(output) = browser.arg(format!("file://{}", sandbox.path(page).display())).output()
    else {
        skip("chromium is not on PATH");
        return None;
    };
    assert!(output.status.success(), "{}", stderr(&output));
    // The page's own policy forbids it to fetch or run anything, and an attempt would be logged.
    assert!(!stderr(&output).contains("Content Security Policy"), "{}", stderr(&output));
    let dom = stdout(&output);
    assert!(!dom.contains("<script") && !dom.contains(" src=") && !dom.contains(" href="), "{dom}");
    Some(dom)
}

#[test]
fn an_experiment_scores_partitions_and_shows_odd_names_as_text_in_a_browser() {
    let (_machine, sandbox) = (own_machine(), Sandbox::new());
    // A trial must outlast the daemon's measuring of each job alone, and hold many runs of each.
    // There are three jobs, because Linux can keep two in step by luck.
    let job = "$C workload $CPUS 250";
    let file = [
        format!("title = '</title><script>'\nsteady = '7s'\npartitions = 2\n{BRISK}"),
        strategies(&["partitions", "consolidator"]),
        workload("<script>", job),
        workload("=1+1", job),
        "[[mix]]\nname = 'm'\nworkloads = ['<script>', '=1+1', '=1+1']\n".into(),
    ];
    sandbox.write("e.toml", format!("\u{feff}{}", file.concat().replace('\n', "\r\n")));
    let digest = sandbox.json("experiment run e.toml");
    let rows = digest["mixes"][0]["rows"].as_array().unwrap();
    assert_eq!([&rows[0]["partition"], &rows[1]["partition"]], ["plain Linux", "1 / 2 / 3"]);
    let [linux, apart] = [0, 1].map(|at| rows[at]["score"]["mean"].as_f64());
    assert!(linux.is_some() && apart > linux, "plain Linux scored {linux:?}, and turns {apart:?}");
    // The host's speed moves between trials, so which was faster is for a benchmark to show.
    let trials = saved(&sandbox);
    assert_eq!(rows.len(), 3);
    for (row, trial) in rows.iter().zip(&trials) {
        let (shown, counted) = (&row["true_throughput"]["mean"], true_throughput(trial, &trials));
        assert!((shown.as_f64().unwrap() - counted).abs() < 1e-9, "{shown} is not {counted}");
    }
    assert_eq!(
        serde_json::from_str::<Value>(&sandbox.read("e-results/results.json")).unwrap(),
        digest
    );
    let sheet = sandbox.read("e-results/results.csv");
    assert!(sheet.contains(",\"'=1+1\",") && sheet.contains(",\"<script>\","), "{sheet}");
    assert!(!sheet.contains("\"=1+1"), "{sheet}");
    assert_eq!(sandbox.processes(), [0; 0]);

    let Some(dom) = in_a_browser(&sandbox, "e-results/report.html") else { return };
    for part in ["score", "cpu", "useful-work", "score-against-truth", "timeline"] {
        assert!(dom.contains(&format!("<figure class=\"{part}\"><svg")), "{part}: {dom}");
    }
    assert!(dom.find("class=\"speedup\"").unwrap() < dom.find("class=\"timeline\"").unwrap());
    assert!(dom.contains("<th>1 &lt;script&gt;</th>") && dom.contains("<th>2 =1+1</th>"), "{dom}");
    assert!(
        dom.contains("<h1>&lt;/title&gt;&lt;script&gt;</h1>") && dom.contains("class=\"heat\"")
    );
}

#[test]
fn run_writes_the_same_page() {
    let (_machine, sandbox) = (own_machine(), Sandbox::new());
    let job = "\"$C workload $(nproc) 5000 # <script>\"";
    sandbox.refuses("run --report missing/page.html 'touch ran'", "cannot write the report");
    assert!(!sandbox.path("ran").exists());
    sandbox.ok(&format!("run --report page.html {job} {job}"));
    let Some(dom) = in_a_browser(&sandbox, "page.html") else { return };
    for part in ["class=\"score\"", "class=\"timeline\"", "class=\"heat\"", "# &lt;script&gt;"] {
        assert!(dom.contains(part), "{part}: {dom}");
    }
}

#[test]
fn rates_come_from_the_workload_and_rounds_are_interleaved() {
    let (_machine, sandbox) = (share_machine(), Sandbox::new());
    let command = "echo rate 1; printf 'rate %s' $(($(cat $FILES/base) + N)); echo >>$HERE/order";
    let file = [
        "repeats = 2\ncool_down = '0s'\nprepare = 'echo 40 >base'\n[vars]\nN = 1\n".into(),
        strategies(&["linux", "serial"]),
        workload("a", command) + "throughput = { regex = 'rate (\\d+)' }\n",
    ];
    sandbox.write("e.toml", file.concat());
    assert_eq!(sandbox.json("experiment check e.toml")["trials"], 4);
    let progress = stderr(&sandbox.ok("experiment run e.toml --set N=2"));
    let rounds: Vec<&str> =
        progress.lines().filter_map(|line| line.split([' ', ',']).nth(2)).collect();
    assert!(rounds.starts_with(&["1", "1", "2", "2"]) && progress.contains(" left"), "{progress}");
    for outcome in saved(&sandbox) {
        assert!((outcome["jobs"][0]["throughput"].as_f64().unwrap() - 42.0).abs() < 1e-9);
        assert!(outcome["machine"]["kernel"].is_string(), "{outcome:#}");
    }
    sandbox.refuses("experiment run e.toml", "other settings");
    sandbox.ok("experiment run e.toml --set N=2 --repeats 3");
    assert_eq!((saved(&sandbox).len(), sandbox.read("order").len()), (6, 6));
}

#[test]
fn a_strategy_sets_variables_or_fits_and_plain_linux_is_always_a_row() {
    let (_machine, sandbox) = (share_machine(), Sandbox::new());
    let command = "[ -z \"$CONSOLIDATOR_FIT\" ] || N=$((N * 4)); echo rate $N";
    let file = [
        format!("{BRISK}[vars]\nN = 1\n"),
        strategies(&["tuned"]) + "use = 'linux'\nvars = { N = 2 }\n",
        strategies(&["fit"]),
        workload("a", command) + "throughput = { regex = 'rate (\\d+)' }\n",
    ];
    sandbox.write("e.toml", file.concat());
    let text = stdout(&sandbox.ok("experiment run e.toml"));
    let verdict = "e\nIn a single round, fit won, with 4.00 times the speed of plain Linux.\n";
    assert!(text.starts_with(verdict) && text.contains("a speed is not their ratio"), "{text}");
    let mix = &sandbox.json("experiment report e-results")["mixes"][0];
    let over_linux = mix["rows"][0]["speedup_over_linux"]["mean"].as_f64().unwrap();
    assert!(
        mix["rows"][2]["strategy"] == "plain Linux" && (over_linux - 2.0).abs() < 1e-9,
        "{mix:#}"
    );
    sandbox.write("e.toml", file.concat() + "vm = {}");
    sandbox.refuses("experiment check e.toml", "fit cannot reach into a guest");
}

#[test]
fn an_interrupted_experiment_leaves_nothing_running_and_resumes() {
    let _machine = share_machine();
    for signal in [Signal::SIGINT, Signal::SIGKILL] {
        let mut sandbox = Sandbox::new();
        let command = "cd $HERE; echo >>runs; [ $(wc -l <runs) != 2 ] ||
                       { (setsid sleep 600 &); echo $$ >hanging; sleep 600; }";
        sandbox.write(
            "e.toml",
            [BRISK, &strategies(&["consolidator"]), &workload("a", command)].concat(),
        );
        let runner = sandbox.start("exec $C experiment run e.toml --repeats 3");
        sandbox.pid_in("hanging");
        sandbox.refuses("experiment run e.toml", "another experiment is running");
        kill(runner, signal);
        assert_eq!(sandbox.wait(runner).signal(), Some(signal as i32));
        until("everything to end", || sandbox.processes().is_empty());
        let first = saved(&sandbox);
        assert_eq!((first.len(), &sandbox.json("experiment check e.toml")["done"]), (1, &1.into()));
        sandbox.ok("experiment run e.toml --repeats 3");
        // Each round also has a trial of plain Linux.
        assert_eq!((saved(&sandbox).contains(&first[0]), sandbox.read("runs").len()), (true, 7));
    }
}

#[test]
fn a_workload_that_hangs_fails_or_passes_a_cap_costs_only_its_own_trial() {
    let (_machine, sandbox) = (share_machine(), Sandbox::new());
    let cases = [
        ("true", None),
        ("sleep 600", Some("within the timeout of 3s")),
        ("no-such-program", Some("lacks a program")),
        ("kill -KILL $(ps -o ppid= $PPID); sleep 600", Some("within the timeout")),
        ("echo sorry; exit 3", Some("status 3 after \"sorry\"")),
        ("perl -e '$x = 1 x 3e7; sleep 600'", Some("MiB of memory")),
        ("for f in a b c; do head -c 900000 /dev/zero >$f; done; sleep 600", Some("MiB of disk")),
    ];
    let mut file = format!("{BRISK}timeout = '3s'\nmemory = '32MiB'\ndisk = '1MiB'\n");
    for (at, (command, _)) in cases.iter().enumerate() {
        file += &workload(&at.to_string(), command);
        file += &format!("[[mix]]\nname = '{at}'\nworkloads = ['{at}']\nstrategies = ['linux']\n");
    }
    sandbox.write("e.toml", file);
    let output = sandbox.cli("experiment run e.toml");
    assert!(stderr(&output).contains("6 trials failed"), "{}", stderr(&output));
    assert_eq!(output.status.code(), Some(1));
    assert_eq!(saved(&sandbox).len(), cases.len());
    for (outcome, (_, cause)) in saved(&sandbox).iter().zip(cases) {
        let failure = outcome["failure"].as_str();
        assert!(
            cause.map_or(failure.is_none(), |cause| failure.unwrap().contains(cause)),
            "{failure:?}"
        );
    }
    assert!(sandbox.read("e-results/report.html").contains("lacks a program"));
    assert_eq!(sandbox.processes(), [0; 0]);
    assert!(!sandbox.path("e-results/scratch").exists());
}

#[test]
fn a_mitigation_reaches_the_workload_and_no_other_process() {
    let (_machine, sandbox) = (share_machine(), Sandbox::new());
    let ours = || std::fs::read_to_string("/proc/self/status").unwrap();
    if !ours().contains("Speculation_Store_Bypass:\tthread vulnerable") {
        return skip_for_hardware("store bypass is not under each process's control here");
    }
    let command = "grep -q 'Bypass:.thread mitigated' /proc/self/status; echo status $(($? + 1))";
    let file = [
        BRISK.into(),
        strategies(&["linux"]),
        strategies(&["safe"]) + "use = 'linux'\nmitigate = ['store-bypass']\n",
        workload("a", command) + "throughput = { regex = 'status (.)' }\n",
    ];
    sandbox.write("e.toml", file.concat());
    let speedup = &sandbox.json("experiment run e.toml")["mixes"][0]["rows"][1]["speedup"]["mean"];
    assert!((speedup.as_f64().unwrap() - 0.5).abs() < 1e-9, "{speedup}");
}

#[test]
fn a_bad_experiment_is_refused_before_anything_runs() {
    let sandbox = Sandbox::new();
    let a = workload("a", "true");
    for (file, cause) in [
        (String::new(), "at least one [[workload]]"),
        (format!("version = 2\n{a}"), "this release reads 1"),
        (format!("repeat = 2\n{a}"), "unknown field `repeat`"),
        (format!("\nrepeats = 0\n{a}"), "line 2, key repeats"),
        (format!("{a}{a}"), "line 5, key workload.name: \"a\" is given twice"),
        (format!("{a}throughput = {{ regex = 'x' }}"), "put the number in a group"),
        (format!("{a}[[mix]]\nname = 'm'\nworkloads = ['b']"), "no workload \"b\""),
        (format!("{a}{}", strategies(&["fast"])), "give use"),
        (format!("{a}{}neighbour = 'a'", strategies(&["linux"])), "a workload with a vm"),
        (format!("{a}{}append = 'pti=off'\n", strategies(&["linux"])), "boots no kernel"),
        (format!("{a}[vars]\n'a;b' = 1"), "a variable's name"),
        (format!("needs = ['no-such-program']\n{a}"), "no-such-program is not on PATH"),
        (format!("{a}vm = {{}}"), "consolidator experiment guest"),
        (format!("{a}vm = {{ disk = 'none.img' }}"), "none.img: No such file"),
    ] {
        sandbox.write("e.toml", file);
        sandbox.refuses("experiment run e.toml --guest none", cause);
        assert!(!sandbox.path("e-results").exists());
    }
    sandbox.write("e.toml", a);
    sandbox.refuses("experiment run e.toml --set X=1", "one of [vars]");
    sandbox.refuses("experiment run e.toml --out .", "holds other files");
    sandbox.refuses("experiment report .", "experiment.json");
}

#[test]
fn every_shipped_experiment_is_valid_and_shorter_when_quick() {
    let sandbox = Sandbox::new();
    let files: Vec<_> =
        std::fs::read_dir(Path::new(ROOT).join("configs/experiments")).unwrap().collect();
    assert!(files.len() >= 4);
    for file in files {
        let file = file.unwrap().path();
        // Its programs need not be installed for the forecast to be printed.
        let [full, quick] = ["", "--quick"].map(|form| {
            let output =
                sandbox.cli(&format!("experiment check --json {form} '{}'", file.display()));
            serde_json::from_slice::<Value>(&output.stdout)
                .unwrap_or_else(|_| panic!("{}", stderr(&output)))
        });
        assert!(quick["duration_s"].as_f64() < full["duration_s"].as_f64(), "{file:?}");
        let differences = quick["differences"].as_array().unwrap();
        assert_eq!(
            quick["paper"].is_string(),
            differences.iter().any(|d| d["what"] == "processor")
        );
    }
}

#[test]
fn results_of_version_1_are_read_and_later_ones_refused() {
    let sandbox = Sandbox::new();
    assert!(
        sandbox
            .shell(&format!("cp -r '{ROOT}/tests/data/results-1' r"))
            .status()
            .unwrap()
            .success()
    );
    let digest = sandbox.json("experiment report r");
    assert_eq!((&digest["trials"], &digest["failed"]), (&5.into(), &0.into()));
    assert!(digest["mixes"][0]["rows"][1]["score"]["mean"].as_f64().unwrap() > 0.5);
    assert!(sandbox.read("r/plots/mix1-timeline.svg").contains("stencil"));
    sandbox.write("r/trials/later.json", "{\"version\": 99}");
    sandbox.refuses("experiment report r", "its version is 99");
}
