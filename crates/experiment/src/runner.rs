//! Runs trials: starts the workloads, puts them under a strategy, times them, and ends them.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, bail};
use api::base::signals::Signals;
use api::base::{proc_root, sys_root};
use api::client::Client;
use api::client::watcher::Watcher;
use api::config::Config;
use api::protocol::{Registration, Report, Request};
use fit::settings::Mode;
use launch::fitting::environment;
use nix::sys::signal::Signal;
use pmu::Energy;

use crate::agenda::{Trial, group};
use crate::file::{Accelerator, Experiment, Method, Mix, Strategy, Vm, Workload};
use crate::machine::{Machine, Throttling};
use crate::qemu;
use crate::results::{Outcome, ResultsDir, VERSION};
use crate::subject::{Launch, Subject, disk_use};

/// How often caps are checked, and the daemon and the energy counters read.
const LOOK_EVERY: Duration = Duration::from_millis(500);
/// Where KVM works, a kernel that we load reaches its shell well within this.
const KVM_PATIENCE: Duration = Duration::from_secs(8);
const BLIND_TURN: Duration = Duration::from_millis(100);
/// A suspended experiment would time its own suspension, so that too ends it.
pub const ENDING: [Signal; 5] =
    [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP, Signal::SIGQUIT, Signal::SIGTSTP];

/// The error that a signal to end becomes.
#[derive(Debug)]
pub struct Interrupted(pub Signal);

impl std::fmt::Display for Interrupted {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "interrupted by {}", self.0)
    }
}

impl std::error::Error for Interrupted {}

pub struct TrialRunner<'a> {
    experiment: &'a Experiment,
    store: &'a ResultsDir,
    pub machine: Machine,
    /// The located guests, by workload.
    guests: BTreeMap<String, Vm>,
    accelerator: Accelerator,
    /// The experiment file's directory.
    here: PathBuf,
    /// A disk with what `prepare` made.
    files: Option<PathBuf>,
    signals: Signals,
}

/// A trial's processes. Dropping it ends them all.
#[derive(Default)]
struct Participants {
    subjects: Vec<Subject>,
    daemon: Option<Client>,
}

impl Drop for Participants {
    fn drop(&mut self) {
        // A paused warden could not act until its turn.
        let _ =
            self.daemon.as_mut().map(|client| client.ask::<()>(Request::Enable { enabled: false }));
        self.subjects.iter().for_each(Subject::dismiss);
        self.subjects.clear();
        // It ends once we have hung up.
        let daemon = self.daemon.take().and_then(|client| client.daemon);
        let _ = daemon.map(|mut daemon| daemon.wait());
    }
}

/// The daemon that a strategy asks for, if it asks for one.
fn config(strategy: &Strategy, trial: &Trial) -> Option<Config> {
    let mut config = Config::default();
    // No trial may profit from an earlier one.
    (config.scheduler, config.remember) = (strategy.scheduler.clone(), false);
    config.gate = strategy.gate.unwrap_or_default();
    let settings = &mut config.scheduler;
    match strategy.method() {
        Method::Linux | Method::Fit | Method::Serial => return None,
        Method::Consolidator => {}
        Method::Turns => {
            settings.schedule = (0..trial.workloads.len()).map(|at| vec![group(at)]).collect();
            (settings.gamma, settings.grace) = (BLIND_TURN, Duration::ZERO);
        }
        Method::Partitions => {
            let slot = |slot: &Vec<usize>| slot.iter().copied().map(group).collect();
            settings.schedule = trial.partition.iter().flatten().map(slot).collect();
            settings.measure = true;
        }
    }
    Some(config)
}

impl<'a> TrialRunner<'a> {
    /// Runs `prepare`, and finds out whether KVM works.
    pub fn set_up(
        experiment: &'a Experiment,
        store: &'a ResultsDir,
        machine: Machine,
        guests: BTreeMap<String, Vm>,
        here: PathBuf,
    ) -> anyhow::Result<Self> {
        let (signals, accelerator) = (Signals::catch(&ENDING)?, experiment.accelerator);
        let mut runner =
            Self { experiment, store, machine, guests, accelerator, here, files: None, signals };
        runner.prepare()?;
        if let Some(name) = runner.guests.keys().next().cloned() {
            let how = match accelerator {
                Accelerator::Auto => runner.try_kvm(&name)?,
                Accelerator::Kvm => "KVM".into(),
                Accelerator::Tcg => "TCG (emulation), as the file asks".into(),
            };
            let version = qemu::version().unwrap_or_default();
            runner.machine.hypervisor = Some(format!("QEMU {version} with {how}"));
        }
        Ok(runner)
    }

    fn prepare(&mut self) -> anyhow::Result<()> {
        let dir = self.store.emptied("files")?;
        let Some(command) = self.experiment.prepare.clone() else { return Ok(()) };
        let workload = Workload { name: "prepare".into(), command, ..Workload::default() };
        let plain = Strategy::default();
        let mut launch = self.launch(&workload, None, &Mix::default(), &plain, "prepare", 0)?;
        (launch.dir, launch.again, launch.disk) = (dir.clone(), false, bytesize::ByteSize::tib(64));
        let mut subjects = [Subject::start(launch)?];
        subjects[0].go();
        let due = Instant::now() + self.experiment.timeout;
        self.attend(&mut subjects, due, |subjects, _| Ok(subjects[0].job.runs > 0))?;
        if !self.guests.is_empty() {
            let image = self.store.dir.join("files.img");
            qemu::make_disk(&dir, disk_use(&dir), &image)?;
            self.files = Some(image);
        }
        Ok(())
    }

    /// `/dev/kvm` can be there and run nothing, so only a boot tells.
    fn try_kvm(&mut self, name: &str) -> anyhow::Result<String> {
        self.accelerator = Accelerator::Kvm;
        let mut vm = self.guests[name].clone();
        if vm.kernel.is_some() {
            vm.boot_timeout = vm.boot_timeout.min(KVM_PATIENCE);
        }
        let workload = Workload { name: "KVM".into(), command: ":".into(), ..Workload::default() };
        let plain = Strategy::default();
        let launch = self.launch(&workload, Some(vm), &Mix::default(), &plain, "kvm", 0)?;
        match self.boot(&mut [Subject::start(launch)?]) {
            Ok(()) => Ok("KVM".into()),
            Err(error) if error.is::<Interrupted>() => Err(error),
            Err(_) => {
                self.accelerator = Accelerator::Tcg;
                Ok("TCG (emulation), as no guest booted under KVM".into())
            }
        }
    }

    fn launch<'b>(
        &self,
        workload: &'b Workload,
        vm: Option<Vm>,
        mix: &Mix,
        strategy: &'b Strategy,
        id: &str,
        member: usize,
    ) -> anyhow::Result<Launch<'b>> {
        let (experiment, cpus) = (self.experiment, self.machine.cpus);
        let vm = vm.map(|vm| Vm { cpus: mix.vm_cpus.unwrap_or(vm.cpus).min(cpus), ..vm });
        let files = vm.as_ref().map_or(self.store.dir.join("files"), |_| qemu::FILES.into());
        let port = std::net::TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
        let memory = vm.as_ref().map_or(experiment.memory, |vm| vm.memory);
        let ours: [(&str, OsString); 7] = [
            ("CPUS", vm.as_ref().map_or(cpus, |vm| vm.cpus).to_string().into()),
            ("FILES", files.into()),
            ("HERE", self.here.clone().into()),
            ("SELF", std::env::current_exe()?.into()),
            ("PORT", port.to_string().into()),
            ("MEMORY", memory.as_u64().to_string().into()),
            ("DISK", experiment.disk.as_u64().to_string().into()),
        ];
        let text = |value: &toml::Value| value.as_str().map_or(value.to_string(), str::to_owned);
        let given = experiment
            .vars
            .iter()
            .chain(&mix.vars)
            .chain(&strategy.vars)
            .map(|(name, value)| (&**name, text(value).into()));
        let fitted = match strategy.method() {
            Method::Fit => environment::variables(Mode::Follow, environment::Purpose::Command)?,
            _ => Default::default(),
        };
        let vars = ours.into_iter().chain(fitted).chain(given);
        let guest = |vm: Vm| {
            let line =
                qemu::command(&vm, self.accelerator, &strategy.append, self.files.as_deref());
            (line, qemu::setup(&vm, self.files.is_some()), vm.boot_timeout)
        };
        Ok(Launch {
            workload,
            vars: vars.map(|(name, value)| (name.into(), value)).collect(),
            again: experiment.steady.is_some(),
            guest: vm.map(guest),
            mitigate: &strategy.mitigate,
            dir: self.store.emptied(&format!("scratch/{}", group(member)))?,
            log: self.store.dir.join(format!("logs/{id}-{}.log", group(member))),
            memory: experiment.memory,
            disk: experiment.disk,
        })
    }

    /// Listens to the subjects until `done`, which is also told when it is time for its housekeeping.
    fn attend(
        &self,
        subjects: &mut [Subject],
        due: Instant,
        mut done: impl FnMut(&mut [Subject], bool) -> anyhow::Result<bool>,
    ) -> anyhow::Result<()> {
        let mut look_at = Instant::now();
        loop {
            if let Some(signal) = self.signals.take() {
                bail!(Interrupted(signal));
            }
            let looking = Instant::now() >= look_at;
            if looking {
                subjects.iter().try_for_each(Subject::police)?;
                look_at = Instant::now() + LOOK_EVERY;
            }
            if done(subjects, looking)? {
                return Ok(());
            }
            if Instant::now() > due
                && let Some(hung) = subjects.iter().min_by_key(|subject| subject.job.runs)
            {
                let timeout = humantime::format_duration(self.experiment.timeout);
                bail!(hung.fault(format!("had not ended within the timeout of {timeout}")));
            }
            let outputs: Vec<_> = subjects.iter().map(AsFd::as_fd).collect();
            let left = look_at.saturating_duration_since(Instant::now());
            let heard = self.signals.wait(&outputs, Some(left))?;
            let speaking = subjects.iter_mut().zip(heard).filter(|(_, heard)| *heard);
            speaking.into_iter().try_for_each(|(subject, _)| subject.listen())?;
        }
    }

    fn boot(&self, subjects: &mut [Subject]) -> anyhow::Result<()> {
        let longest = self.guests.values().map(|vm| vm.boot_timeout).max().unwrap_or_default();
        let due = Instant::now() + longest + self.experiment.timeout;
        self.attend(subjects, due, |all, _| Ok(all.iter().all(|subject| subject.ready)))
    }

    /// A trial that fails has an outcome too. The error is for an interruption.
    pub fn run(&self, trial: &Trial) -> anyhow::Result<Outcome> {
        let began = Instant::now();
        let mut outcome = Outcome {
            version: VERSION,
            trial: trial.clone(),
            machine: Machine { hypervisor: self.machine.hypervisor.clone(), ..Machine::read()? },
            began: humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
            ..Outcome::default()
        };
        let mut participants = Participants::default();
        let ran = self.perform(trial, &mut participants, &mut outcome);
        let measured = participants.subjects.iter().take(trial.workloads.len());
        outcome.jobs = measured.map(|subject| subject.job.clone()).collect();
        outcome.neighbour =
            participants.subjects.get(trial.workloads.len()).map(|it| it.job.clone());
        drop(participants);
        // What cannot be removed now stops the next trial, which says why.
        let _ = std::fs::remove_dir_all(self.store.dir.join("scratch"));
        match ran {
            Err(error) if error.is::<Interrupted>() => return Err(error),
            ran => outcome.failure = ran.err().map(|error| format!("{error:#}")),
        }
        outcome.took_s = began.elapsed().as_secs_f64();
        Ok(outcome)
    }

    fn perform(
        &self,
        trial: &Trial,
        participants: &mut Participants,
        outcome: &mut Outcome,
    ) -> anyhow::Result<()> {
        let (experiment, plain) = (self.experiment, Strategy::default());
        let mix =
            experiment.mixes.iter().find(|mix| mix.name == trial.mix).context("no such mix")?;
        let strategy = experiment.strategy(&trial.strategy).unwrap_or(&plain);
        let count = trial.workloads.len();
        for (at, name) in trial.workloads.iter().chain(&strategy.neighbour).enumerate() {
            let workload = experiment.workload(name).context("no such workload")?;
            let vm = self.guests.get(name).cloned();
            let mut launch = self.launch(workload, vm, mix, strategy, &trial.id, at)?;
            launch.again |= at == count;
            participants.subjects.push(Subject::start(launch)?);
            participants.subjects[at].job.group = group(at);
        }
        self.boot(&mut participants.subjects)?;
        // After the boots, which heat the machine too.
        let cool_at = Instant::now() + experiment.cool_down;
        self.attend(&mut participants.subjects, cool_at + experiment.timeout, |_, _| {
            Ok(Instant::now() >= cool_at)
        })?;

        if let Some(config) = config(strategy, trial) {
            let client = participants.daemon.insert(Client::private(&config)?);
            for subject in &participants.subjects {
                let (name, pids) = (subject.job.group.clone(), vec![subject.pid()]);
                let registration = Registration { name, pids, keepers: true, ..Default::default() };
                client.ask::<Vec<String>>(Request::Register(registration))?;
            }
        }
        self.measure(participants, count, strategy.method() == Method::Serial, outcome)
    }

    /// The first `count` subjects are measured. Any other is a neighbour.
    fn measure(
        &self,
        participants: &mut Participants,
        count: usize,
        serial: bool,
        outcome: &mut Outcome,
    ) -> anyhow::Result<()> {
        let (steady, daemon) = (self.experiment.steady, &mut participants.daemon);
        let (mut energy, mut watcher) = (Energy::open(sys_root()).ok(), Watcher::default());
        let mut joules = energy.as_mut().and_then(|energy| energy.take().ok()).map(|_| 0.0);
        let (before, began) = (Throttling::read(proc_root(), sys_root()), Instant::now());
        let mut registered = vec![true; count];
        self.attend(
            &mut participants.subjects,
            began + self.experiment.timeout,
            |subjects, looking| {
                for at in 0..subjects.len() {
                    let waits =
                        serial && (1..count).contains(&at) && subjects[at - 1].job.runs == 0;
                    if !waits && !subjects[at].has_begun() {
                        subjects[at].go();
                    }
                }
                outcome.wall_s = began.elapsed().as_secs_f64();
                let done = subjects[..count].iter().all(|subject| subject.job.runs > 0)
                    && began.elapsed() >= steady.unwrap_or_default();
                if let Some(energy) = energy.as_mut().filter(|_| looking || done) {
                    joules = joules.zip(energy.take().ok()).map(|(sum, more)| sum + more.0);
                }
                let Some(client) = daemon else { return Ok(done) };
                for (subject, registered) in subjects.iter().zip(&mut registered) {
                    if steady.is_none() && subject.job.runs > 0 && std::mem::take(registered) {
                        client
                            .ask::<()>(Request::Unregister { name: subject.job.group.clone() })?;
                    }
                }
                if looking {
                    let status: Report = client.ask(Request::Status)?;
                    watcher.observe(client, &status, |_| true);
                }
                Ok(done)
            },
        )?;
        outcome.throttling = Throttling::read(proc_root(), sys_root()).since(before);
        (outcome.joules, outcome.seen) = (joules, watcher.seen);
        Ok(())
    }
}
