//! A status as Prometheus metrics. They are made anew for each scrape, so a departed group leaves
//! no series. What is unknown has none either, and energy is left out: any user can read these.

use api::base::tame;
use api::protocol::{GroupReport, Report};
use prometheus::{CounterVec, GaugeVec, Opts, Registry, TextEncoder};

const PHASES: [&str; 6] = ["idle", "off", "observing", "evaluating", "trying", "enforcing"];

struct Page(Registry);

impl Page {
    /// One metric, with a series for each row. A name that ends in `_total` is a counter's.
    fn add(
        &self,
        name: &str,
        help: &str,
        labels: &[&str],
        rows: impl IntoIterator<Item = (Vec<String>, f64)>,
    ) -> prometheus::Result<()> {
        let options = Opts::new(name, help).namespace("consolidator");
        if name.ends_with("_total") {
            let counter = CounterVec::new(options, labels)?;
            rows.into_iter().for_each(|(row, value)| counter.with_label_values(&row).inc_by(value));
            return self.0.register(Box::new(counter));
        }
        let gauge = GaugeVec::new(options, labels)?;
        rows.into_iter().for_each(|(row, value)| gauge.with_label_values(&row).set(value));
        self.0.register(Box::new(gauge))
    }

    fn one(&self, name: &str, help: &str, value: impl Into<Option<f64>>) -> prometheus::Result<()> {
        self.add(name, help, &[], value.into().map(|value| (Vec::new(), value)))
    }
}

pub fn render(report: &Report) -> prometheus::Result<String> {
    let page = Page(Registry::new());
    groups(&page, &report.status.groups)?;
    schedule(&page, report)?;
    overhead(&page, report)?;
    TextEncoder::new().encode_to_string(&page.0.gather())
}

fn groups(page: &Page, groups: &[GroupReport]) -> prometheus::Result<()> {
    let info = groups.iter().map(|GroupReport { status, gate, process, .. }| {
        let process = tame(process.as_deref().unwrap_or_default());
        (vec![status.name.clone(), status.user.to_string(), gate.clone(), process], 1.0)
    });
    let labels = ["group", "uid", "gate", "process"];
    page.add(
        "group_info",
        "A group's owner, its gate, and the name of its first process.",
        &labels,
        info,
    )?;
    let each = |name, help, value: fn(&GroupReport) -> Option<f64>| {
        let rows = groups.iter().filter_map(|g| Some((vec![g.status.name.clone()], value(g)?)));
        page.add(name, help, &["group"], rows)
    };
    each("group_speed_ratio", "Measured speed, against running alone.", |g| {
        Some(g.status.speed?.0)
    })?;
    each("group_paused_seconds_total", "Time spent in finished pauses.", |g| {
        Some(g.status.paused_s)
    })?;
    each("group_longest_pause_seconds", "The longest pause so far.", |g| {
        Some(g.status.longest_pause_s)
    })?;
    each("group_demand_cpus", "CPU time that it gets or waits for.", |g| {
        Some(g.status.demand_cpus?.0)
    })?;
    each("group_cpu_seconds_total", "CPU time of its own processes.", |g| {
        Some(g.status.protected.own_cpu_s)
    })?;
    each("group_offloaded_cpu_seconds_total", "CPU time spent on its behalf.", |g| {
        Some(g.status.protected.offloaded_cpu_s)
    })?;
    each("group_cap_cpus", "The cap on both together.", |g| Some(g.status.protected.cpu_cap?.0))?;
    each("group_own_cpus", "CPUs that no other group may use.", |g| {
        Some(g.status.protected.share.as_ref()?.own_cpus.as_ref()?.len() as f64)
    })?;
    each("group_slo_target_seconds", "Its latency target.", |g| {
        Some(g.status.protected.slo.as_ref()?.target_s)
    })?;
    each("group_slo_latency_seconds", "The last reading of its latency.", |g| {
        g.status.protected.slo.as_ref()?.latency_s
    })?;
    each("group_slo_misses_total", "Readings over the target.", |g| {
        Some(g.status.protected.slo.as_ref()?.misses as f64)
    })?;
    each("group_slo_level", "Steps taken against batch work.", |g| {
        Some(g.status.protected.slo.as_ref()?.level.into())
    })?;
    each("group_slo_stale", "1 if its latency cannot be read.", |g| {
        Some(g.status.protected.slo.as_ref()?.stale.into())
    })?;
    each("group_suspect", "1 while the detector suspects it.", |g| Some(g.suspect.into()))?;
    each("group_alerts_total", "Times that it came under suspicion.", |g| Some(g.alerts as f64))?;
    each(
        "group_waits_for_isolation",
        "1 while it is secure, and waits for a tenant that cannot be paused.",
        |g| Some(g.status.protected.waits_for_isolation.into()),
    )?;
    each("group_unpausable", "1 if pausing it has lately failed.", |g| {
        Some(g.status.unpausable.into())
    })
}

fn schedule(page: &Page, report: &Report) -> prometheus::Result<()> {
    let (status, phase) = (&report.status, report.status.phase.to_string());
    let phases = PHASES.map(|name| (vec![name.to_owned()], f64::from(name == phase)));
    page.add("phase", "1 for what the scheduler is doing.", &["phase"], phases)?;
    page.one("groups", "Registered groups.", status.groups.len() as f64)?;
    page.one(
        "gangs",
        "Gangs that have been found, inside jobs or by auto.",
        report.gangs.len() as f64,
    )?;
    page.one(
        "gangs_left_alone",
        "Gangs that contend, and may not be paused.",
        report.left_alone.len() as f64,
    )?;
    page.one("slots", "Slots that take turns. One is plain Linux.", status.schedule.len() as f64)?;
    let gain = status.gain.as_ref().filter(|gain| gain.ratio.is_some());
    page.one(
        "gain_ratio",
        "Estimated speed over plain Linux's, since the present groups came.",
        gain.and_then(|g| g.ratio),
    )?;
    page.one("gain_age_seconds", "Time since plain Linux was measured.", gain.map(|g| g.age_s))?;
    let outside = status.unregistered_cpus.map(|cpus| cpus.0);
    page.one("unregistered_cpus", "CPU time of other processes, and steal time.", outside)?;
    page.one("max_pause_seconds", "The configured pause limit.", report.max_pause_s)?;
    let help = "Failures to resume a process, or to thaw or remove a cgroup.";
    page.one("restore_failures_total", help, report.restore_failures as f64)?;
    page.one(
        "config_refused",
        "1 if the last reload was refused.",
        f64::from(report.config_refused),
    )?;
    page.one(
        "isolation_lost",
        "1 if isolation has been lost since the last `on`.",
        f64::from(report.isolation_lost),
    )?;
    if let Some(turns) = &report.turns {
        page.one("clock_skew_seconds", "How far apart the nodes' clocks may be.", turns.skew_s)?;
        page.one(
            "clock_steps_total",
            "Steps of the wall clock that turns have followed.",
            turns.clock_steps as f64,
        )?;
        let doubts = [("clock", &turns.clock_doubt), ("view", &turns.view_doubt)];
        let doubts =
            doubts.map(|(cause, doubt)| (vec![cause.to_owned()], f64::from(doubt.is_some())));
        page.add(
            "turns_in_doubt",
            "1 if turns across nodes cannot be relied on.",
            &["cause"],
            doubts,
        )?;
    }
    let worst = report.exposure.as_ref().and_then(|exposure| exposure.worst.as_ref());
    page.one(
        "worst_exposure_ratio",
        "The most of its run time that any group spent beside another.",
        worst.map(|pair| pair.share),
    )?;
    page.one(
        "detector_up",
        "1 if the detector has counts to read.",
        report.detector.as_ref().map(|state| f64::from(state != "unavailable")),
    )?;
    if let Some(done) = &report.handovers {
        page.one(
            "isolation_breaches_total",
            "Times that a tenant was on a CPU in another's turn.",
            done.breaches as f64,
        )?;
        page.one("sanitised_total", "Hand-overs that the shim sanitised.", done.sanitised as f64)?;
        page.one("sanitising_seconds_total", "The time that took.", done.sanitising_s)?;
    }
    page.one("guardian_up", "1 if there is a guardian.", f64::from(report.guardian_pid.is_some()))
}

fn overhead(page: &Page, report: &Report) -> prometheus::Result<()> {
    let ours = [("daemon", Some(report.daemon_pid)), ("guardian", report.guardian_pid)];
    let stat = |pid: u32| procfs::process::Process::new(pid as i32).and_then(|p| p.stat()).ok();
    let stats: Vec<_> =
        ours.iter().filter_map(|(name, pid)| Some((name, stat((*pid)?)?))).collect();
    let each = |name, help, value: fn(&procfs::process::Stat) -> f64| {
        let rows = stats.iter().map(|(role, stat)| (vec![role.to_string()], value(stat)));
        page.add(name, help, &["role"], rows)
    };
    each("cpu_seconds_total", "Our own CPU time.", |stat| {
        (stat.utime + stat.stime) as f64 / procfs::ticks_per_second() as f64
    })?;
    each("resident_memory_bytes", "Our own memory.", |stat| {
        (stat.rss * procfs::page_size()) as f64
    })?;
    page.one(
        "exploring_seconds_total",
        "Time spent on evaluation and trials.",
        report.status.exploring_s,
    )?;
    if let Some(health) = report.sampling.as_ref().map(|sampling| sampling.health) {
        page.one("samples_total", "Samples read.", health.samples as f64)?;
        page.one("samples_lost_total", "Records dropped for a full ring.", health.lost as f64)?;
        page.one(
            "sampling_throttles_total",
            "Times that the kernel held sampling back.",
            health.throttled as f64,
        )?;
    }
    let late = report.switch_late_p99_ms.map(|late| late / 1e3);
    page.one(
        "switch_lateness_seconds",
        "How late the last 1,000 switches came, at the 99th percentile.",
        late,
    )
}
