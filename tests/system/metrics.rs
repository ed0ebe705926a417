//! The Prometheus metrics, and the alert rules.

use std::io::{Read, Write};
use std::net::TcpStream;

use crate::sandbox::*;

const REPOSITORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");

/// Starts a daemon that serves metrics on a free port, and returns the address.
pub fn exporter(sandbox: &mut Sandbox, settings: &str) -> String {
    sandbox.write(
        "config.toml",
        format!("gate = 'auto'\n[metrics]\nenabled = true\nlisten = '127.0.0.1:0'\n[scheduler]\n{settings}"),
    );
    sandbox.daemon_again();
    sandbox.read("err").split("http://").nth(1).unwrap().split('/').next().unwrap().into()
}

pub fn get(address: &str, path: &str) -> String {
    let (mut stream, mut answer) = (TcpStream::connect(address).unwrap(), String::new());
    write!(stream, "GET {path} HTTP/1.1\r\nHost: test\r\n\r\n").unwrap();
    stream.read_to_string(&mut answer).unwrap();
    answer
}

fn scrape(address: &str) -> String {
    get(address, "/metrics").split_once("\r\n\r\n").unwrap().1.into()
}

fn value(page: &str, series: &str) -> Option<f64> {
    page.lines()
        .find_map(|line| line.strip_prefix(&format!("consolidator_{series} "))?.parse().ok())
}

fn promtool(sandbox: &Sandbox, arguments: &str) {
    let output = sandbox.shell(&format!("promtool {arguments}")).output().unwrap();
    match output.status.code() {
        Some(127) => skip("promtool is not installed"),
        code => assert_eq!(code, Some(0), "{output:?}"),
    }
}

#[test]
fn metrics_pass_promtool_with_odd_names_and_drop_departed_groups() {
    let _machine = share_machine();
    let mut sandbox = Sandbox::new();
    let address = exporter(&mut sandbox, TURNS);
    let odd = sandbox.copy("/bin/sleep", "a\"b\nc\x1b[2J\\");
    let job = sandbox.adopt(sandbox.command(odd).arg("600"));
    sandbox.ok(&format!("register a --pid {job}"));
    sandbox.job("b", IDLE);
    see_turns(job, 3);
    let page = scrape(&address);
    assert!(page.contains(r#"process="a\"b\nc\\u{1b}[2J\\""#) && !page.contains('\x1b'), "{page}");
    let [paused, longest] = ["paused_seconds_total", "longest_pause_seconds"]
        .map(|name| value(&page, &format!("group_{name}{{group=\"a\"}}")).unwrap());
    assert!(longest > 0.03 && paused > longest, "{page}");
    assert_eq!(
        (value(&page, "slots"), value(&page, "restore_failures_total")),
        (Some(2.0), Some(0.0))
    );
    assert_eq!(value(&page, "gain_ratio"), None);
    sandbox.write("page", &page);
    promtool(&sandbox, "check metrics <page");

    sandbox.ok("unregister a");
    let page = scrape(&address);
    assert!(!page.contains("group=\"a\"") && page.contains("group=\"b\""), "{page}");
    assert!(get(&address, "/").starts_with("HTTP/1.1 404"));
}

#[test]
fn every_alert_has_its_metric_once_there_is_a_gain() {
    let _machine = own_machine();
    let mut sandbox = Sandbox::new();
    let address = exporter(&mut sandbox, "");
    if sandbox.status()["meter"] != "profile" {
        return skip("perf is denied, so there is no measured gain");
    }
    let width = std::thread::available_parallelism().unwrap();
    for name in ["a", "b"] {
        sandbox.job(name, &format!("exec $C workload {width} 1000000000"));
    }
    let page = find("a gain", || {
        // Only the operator has plain Linux measured for as long as a gain needs.
        sandbox.ok("matrix --measure");
        Some(scrape(&address)).filter(|page| value(page, "gain_ratio").is_some())
    });
    assert!(
        value(&page, "group_speed_ratio{group=\"a\"}").is_some_and(|speed| speed > 0.2),
        "{page}"
    );
    let service = sandbox.start(IDLE);
    sandbox.ok(&format!("register service --pid {service} --slo 1ms --slo-source latency"));
    let both = page.clone()
        + &find("an SLO", || Some(scrape(&address)).filter(|page| page.contains("slo_stale")));
    let alerts = std::fs::read_to_string(format!("{REPOSITORY}/packaging/alerts.yml")).unwrap();
    let words = alerts.split(|c: char| !c.is_alphanumeric() && c != '_');
    for metric in words.filter(|word| word.starts_with("consolidator_")) {
        assert!(both.contains(&format!("# TYPE {metric} ")), "{metric}");
    }
    sandbox.write("page", &page);
    promtool(&sandbox, "check metrics <page");
    promtool(&sandbox, &format!("test rules {REPOSITORY}/tests/data/alerts-test.yml"));
}

#[test]
fn there_is_no_port_unless_it_is_asked_for() {
    let _machine = share_machine();
    let mut sandbox = Sandbox::new();
    let daemon = procfs::process::Process::new(sandbox.daemon("signal", "") as i32).unwrap();
    let ports: Vec<u64> = daemon.tcp().unwrap().iter().map(|entry| entry.inode).collect();
    let is_port = |fd: procfs::process::FDInfo| matches!(fd.target, procfs::process::FDTarget::Socket(inode) if ports.contains(&inode));
    assert!(!daemon.fd().unwrap().flatten().any(is_port));
    sandbox.write("on.toml", "metrics.enabled = true");
    assert_eq!(sandbox.json("check-config on.toml")["metrics"]["listen"], "127.0.0.1:9788");
}

#[test]
fn a_reload_may_listen_on_the_port_that_is_in_use_for_the_metrics() {
    let _machine = share_machine();
    let mut sandbox = Sandbox::new();
    let old = exporter(&mut sandbox, "");
    // It was asked for port 0, so this is a change.
    sandbox.write("config.toml", format!("[metrics]\nenabled = true\nlisten = '{old}'"));
    kill(sandbox.status()["daemon_pid"].as_u64().unwrap() as u32, Signal::SIGHUP);
    until("the reload", || sandbox.read("err").contains("the config is reloaded"));
    assert_eq!(value(&scrape(&old), "config_refused"), Some(0.0));
}
