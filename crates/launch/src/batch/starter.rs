//! Starts jobs, in the listed order, as there is room for them.

use std::collections::VecDeque;
use std::io;
use std::path::PathBuf;
use std::time::{Duration, Instant, SystemTime};

use api::base::proc_root;
use api::formats::results::{Entry, is_in_hand};

use super::daemon_client::DaemonClient;
use super::demand::JobActivity;
use super::memory::{Guard, LOOK_EVERY};
use super::output::Output;
use super::pace::{Pace, next_look};
use super::peers::{Peers, Turn};
use super::share::JobShare;
use super::shares::{JobShares, wants_no_share};
use super::worker::{CurrentJob, Worker};
use crate::fitting::budget::Variables;
use crate::jobs::args::{LINGER, MOST_AT_ONCE, RunArgs};
use crate::jobs::list::Jobs;
use crate::jobs::shell::Shell;
use crate::jobs::{Job, Outcome};
use crate::keeper::handle::Keeper;
use crate::keeper::wire::{Batch, Place, Task};

/// Jobs that start together are all registered first, since once they run we compete with them for the
/// CPUs. If that takes longer than this, as many as there are CPUs go ahead.
const REGISTER_TOGETHER: Duration = Duration::from_millis(250);
/// After the machine has refused a process or a descriptor, we try again this much later.
const RETRY_AFTER: Duration = Duration::from_millis(250);
/// A keeper, a shell, and a program or two.
const PROCESSES_A_JOB: usize = 4;

pub struct Starter<'a> {
    args: &'a RunArgs,
    shell: Shell,
    /// Added to each job's environment.
    variables: Variables,
    pub output: Output,
    /// Where the jobs run.
    directory: Option<PathBuf>,
    /// The jobs that wait.
    pub queue: VecDeque<usize>,
    /// Those that another run is at work on, and when to look at them again.
    pub elsewhere: Vec<usize>,
    elsewhere_at: Instant,
    /// As in [`Entry::counts_from`].
    pub counts_from: SystemTime,
    peers: Option<Peers>,
    /// The next job waits only for a CPU.
    wants_cpu: bool,
    /// Workers whose jobs are registered and not yet started, and since when.
    ready: VecDeque<Worker>,
    registering_since: Instant,
    /// Workers that have no job. They are closed unless one is started in them at once.
    pub spare: Vec<Worker>,
    cpus: usize,
    /// The most jobs that a limit on processes seems to allow at once.
    most: usize,
    pub pace: Pace,
    /// Some job has had to wait for room.
    pub has_held_back: bool,
    pub fits: bool,
    memory: Option<Guard>,
    /// Only fitted jobs have them.
    pub shares: Option<JobShares>,
    look_at: Instant,
    retry_at: Instant,
}

/// Whether the machine is short of something that a job's end would give back.
pub fn is_shortage(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::EAGAIN | libc::ENOMEM))
}

impl<'a> Starter<'a> {
    pub fn new(
        args: &'a RunArgs,
        shell: Shell,
        variables: Variables,
        fits: bool,
        output: Output,
        jobs: &Jobs,
        at_once: usize,
    ) -> Self {
        let (capacity, now) =
            (host::cpus(proc_root()).map_or(1.0, |(_, cpus)| cpus.0), Instant::now());
        let guarded = args.min_free.is_some() || jobs.iter().any(|job| job.paced);
        let fits = fits && !variables.is_empty();
        let is_queue = args.results.is_some() || jobs.iter().any(|job| job.paced);
        let limit = args.jobs.unwrap_or(MOST_AT_ONCE).into();
        Self {
            args,
            shell,
            fits,
            pace: Pace::new(capacity, fits, now),
            shares: fits.then(|| JobShares::new(at_once)).flatten(),
            variables,
            output,
            directory: std::env::current_dir().ok(),
            has_held_back: false,
            queue: jobs
                .places()
                .filter(|(_, job)| job.outcome.is_none())
                .map(|(at, _)| at)
                .collect(),
            elsewhere: Vec::new(),
            elsewhere_at: now,
            wants_cpu: false,
            counts_from: SystemTime::UNIX_EPOCH,
            peers: (is_queue && !args.urgent)
                .then(|| Peers::join(args.results.as_deref(), limit))
                .flatten(),
            ready: VecDeque::new(),
            registering_since: now,
            spare: Vec::new(),
            cpus: capacity.ceil() as usize,
            most: usize::MAX,
            memory: guarded.then(|| Guard::new(args.min_free)).flatten(),
            look_at: now,
            retry_at: now,
        }
    }

    pub fn is_done(&self) -> bool {
        self.queue.is_empty() && self.ready.is_empty() && self.elsewhere.is_empty()
    }

    /// The jobs that have yet to start.
    pub fn waiting(&self) -> impl Iterator<Item = usize> {
        let ready = self.ready.iter().map(|worker| &worker.job);
        ready.chain(&self.elsewhere).chain(&self.queue).copied()
    }

    /// The first of those.
    pub fn first_waiting(&self) -> Option<usize> {
        self.waiting().take(self.ready.len() + self.elsewhere.len() + MOST_AT_ONCE as usize).min()
    }

    /// Tells the user's other batches what we run. To `refresh` that, it measures our jobs if theirs wait.
    pub fn tell_peers(&mut self, running: &mut [Worker], refresh: bool) {
        self.peers.iter_mut().filter(|_| refresh).for_each(Peers::look);
        if refresh
            && self.peers.iter().flat_map(|peers| &peers.others).any(|other| other.waiting > 0)
        {
            self.measure(running);
        }
        let Some(peers) = &mut self.peers else { return };
        let each = running.iter().chain(&self.ready).map(|Worker { current, .. }| {
            let most = if self.fits { 1.0 } else { f64::INFINITY };
            (current.demand.cpus.min(most), current.share.as_ref().map(|share| share.cpus.clone()))
        });
        peers.publish(self.queue.len(), self.wants_cpu, each.collect());
    }

    /// Starts no more. Returns the workers that will now have no job.
    pub fn stop(&mut self) -> impl Iterator<Item = Worker> {
        self.queue.clear();
        self.elsewhere.clear();
        self.ready.drain(..).chain(self.spare.drain(..))
    }

    /// Puts back a job that the machine had no room for.
    pub fn defer(&mut self, index: usize, error: &io::Error, daemon: &mut DaemonClient) {
        daemon.warn_once(format!(
            "jobs are waiting for others to end, at a limit of the system's: {error}"
        ));
        self.put_back(index);
        self.retry_at = Instant::now() + RETRY_AFTER;
    }

    fn put_back(&mut self, index: usize) {
        self.queue.insert(self.queue.partition_point(|other| *other < index), index);
    }

    /// Keepers alone have reached a limit on processes, and their jobs will need some too.
    fn scale_back(&mut self, running: usize) {
        self.most = ((running + self.ready.len()) / PROCESSES_A_JOB).max(running).max(1);
        let kept = (self.most - running).min(self.ready.len());
        for worker in self.ready.split_off(kept) {
            self.put_back(worker.job);
            self.spare.push(worker);
        }
    }

    pub fn note_end(&mut self, wall: Duration) {
        self.retry_at = Instant::now();
        self.pace.note_end(self.retry_at, wall);
        self.shares.iter_mut().for_each(|shares| shares.note_end(wall));
    }

    fn measure(&mut self, running: &mut [Worker]) {
        let began = Instant::now();
        if began < self.look_at {
            return;
        }
        let old_enough = running.iter_mut().filter(|worker| {
            worker.current.started && began - worker.current.began >= LOOK_EVERY / 2
        });
        let each = old_enough.map(|worker| {
            worker.current.demand.look(&worker.keeper.tree(), worker.freezer.as_deref())
        });
        self.pace.note_activity(began, each.fold(JobActivity::default(), JobActivity::plus));
        let youngest =
            running.iter().map(|worker| began - worker.current.began).min().unwrap_or_default();
        self.look_at = next_look(began, youngest);
    }

    /// Whether this job may start now. If not, an error may say when to ask again.
    fn admit(
        &mut self,
        job: &Job,
        running: &mut [Worker],
        daemon: &mut DaemonClient,
    ) -> Result<(), Option<Instant>> {
        let (count, now) = (running.len() + self.ready.len(), Instant::now());
        if count >= usize::from(self.args.jobs.unwrap_or(MOST_AT_ONCE)) {
            return Err(None);
        }
        if count >= self.most {
            if !self.pace.is_stalled(now) {
                return Err(Some(now + RETRY_AFTER));
            }
            self.most = count + 1;
        }
        if count > 0 && now < self.retry_at {
            return Err(Some(self.retry_at));
        }
        self.peers.iter_mut().for_each(Peers::look);
        let turn = self.peers.as_ref().map_or(Turn::Ours, |peers| peers.turn(count));
        let theirs =
            Vec::from_iter(self.peers.iter().flat_map(Peers::running).map(|(cpus, _)| *cpus));
        if turn == Turn::Queued {
            self.pace.note_start(now, false);
            return Err(Some(now + LOOK_EVERY));
        }
        let mut forced = false;
        if job.paced && count + theirs.len() > 0 {
            self.measure(running);
            let demands =
                running.iter().chain(&self.ready).map(|worker| worker.current.demand.cpus);
            forced =
                turn == Turn::Theirs || !self.pace.has_room(demands.chain(theirs.iter().copied()));
            if forced
                && !(self.pace.is_stalled(Instant::now())
                    || count == 0 && self.pace.is_starved(now))
            {
                self.wants_cpu = true;
                let is_alone = theirs.is_empty() && turn == Turn::Ours;
                return Err(Some(if is_alone {
                    self.look_at
                } else {
                    self.look_at.min(now + LOOK_EVERY)
                }));
            }
        }
        if let Some(Err(reason)) =
            self.memory.as_mut().map(|guard| guard.admits(count, !self.spare.is_empty()))
        {
            if let Some(reason) = reason {
                daemon.warn_once(reason);
                self.shares.iter_mut().for_each(|shares| shares.room_for = Some(count));
            }
            return Err(Some(now + LOOK_EVERY));
        }
        self.pace.note_start(Instant::now(), forced);
        self.look_at = self.look_at.min(now + LOOK_EVERY);
        Ok(())
    }

    fn go(&mut self, mut worker: Worker, jobs: &mut Jobs, running: &mut Vec<Worker>) {
        let job = &mut jobs[worker.job];
        let others = running.iter().map(|worker| &worker.current);
        let slots = std::collections::BTreeSet::from_iter(others.clone().map(|it| it.slot));
        let slot = (1..).find(|slot| !slots.contains(slot)).unwrap_or(1);
        let theirs = self.peers.iter().flat_map(Peers::running);
        let theirs = Vec::from_iter(
            theirs
                .filter_map(|(wanted, cpus)| Some((JobShare::new(cpus.clone()?, false), *wanted))),
        );
        let others = others.filter_map(|it| Some((it.share.as_ref()?, it.demand.cpus)));
        let others =
            Vec::from_iter(others.chain(theirs.iter().map(|(share, wanted)| (share, *wanted))));
        let waiting: usize =
            self.peers.iter().flat_map(|peers| &peers.others).map(|other| other.waiting).sum();
        let left = 1 + self.ready.len() + self.queue.len() + waiting;
        let share = self
            .shares
            .as_ref()
            .filter(|_| !wants_no_share(&job.text()))
            .map(|shares| shares.give(&job.text(), &others, left));
        let settings = self.shares.as_ref().zip(share.as_ref());
        let (cpus, variables) =
            settings.map(|(all, one)| all.settings(one, others.is_empty())).unwrap_or_default();
        self.shares.iter_mut().for_each(JobShares::note_start);
        job.attempts += 1;
        let entry = |dir| Entry {
            dir,
            name: job.name().into(),
            command: job.text(),
            directory: self.directory.clone(),
            values: job.values.clone(),
            attempt: job.attempts,
            counts_from: self.counts_from,
        };
        let batch = Batch {
            linger: self.args.linger.unwrap_or(LINGER),
            routes: self
                .output
                .routes(self.args.tag.then(|| job.label()).as_deref(), Some(worker.job)),
            entry: job.folder.clone().map(entry),
            cpus,
            variables: variables.into_iter().map(|(name, value)| (name.into(), value)).collect(),
        };
        worker.keeper.start(Task {
            command: self.shell.command(&job.command_in_slot(slot)),
            place: Place::Batch(batch.into()),
        });
        worker.current = CurrentJob { share, slot, ..CurrentJob::default() };
        running.push(worker);
    }

    fn prepare(
        &mut self,
        index: usize,
        jobs: &mut Jobs,
        running: &mut Vec<Worker>,
        daemon: &mut DaemonClient,
    ) {
        if let Some(worker) = self.spare.pop() {
            return self.go(Worker { job: index, ..worker }, jobs, running);
        }
        let is_alone = running.is_empty() && self.ready.is_empty();
        match Keeper::spawn(&self.variables, self.output.relay().cloned(), false, is_alone) {
            Ok(keeper) => {
                if self.ready.is_empty() {
                    self.registering_since = Instant::now();
                }
                self.ready.push_back(Worker::open(keeper.in_scope(), index, &jobs[index], daemon));
            }
            Err(error) if is_shortage(&error) && !is_alone => {
                self.defer(index, &error, daemon);
                if error.kind() == io::ErrorKind::WouldBlock {
                    self.scale_back(running.len());
                }
            }
            Err(error) => {
                daemon.warn_once(format!("cannot start {}: {error}", jobs[index].name()));
                jobs[index].attempts += 1;
                jobs[index].outcome = Some(Outcome { code: 126, wall: Duration::ZERO, cut: None });
            }
        }
    }

    /// Takes one step, so that a signal never waits for many. Returns when to call it again, unless that
    /// is only once a job has ended.
    pub fn step(
        &mut self,
        jobs: &mut Jobs,
        running: &mut Vec<Worker>,
        daemon: &mut DaemonClient,
    ) -> Option<Instant> {
        if !self.elsewhere.is_empty() && Instant::now() >= self.elsewhere_at {
            let is_free = |at: &mut usize| !jobs[*at].folder.as_deref().is_some_and(is_in_hand);
            Vec::from_iter(self.elsewhere.extract_if(.., is_free))
                .into_iter()
                .for_each(|at| self.put_back(at));
            self.elsewhere_at = Instant::now() + RETRY_AFTER;
        }
        self.wants_cpu = false;
        let next = self.queue.front().copied().ok_or(None);
        let admitted =
            next.and_then(|index| self.admit(&jobs[index], running, daemon).map(|()| index));
        self.has_held_back |= next.is_ok() && admitted.is_err();
        if let Ok(index) = admitted {
            self.queue.pop_front();
            self.prepare(index, jobs, running, daemon);
            if self.retry_at > Instant::now() && !self.spare.is_empty() {
                return Some(self.retry_at);
            }
        }
        let more_come =
            admitted.is_ok() && self.queue.front().is_some_and(|next| !jobs[*next].paced);
        let count = match more_come {
            true if self.registering_since.elapsed() < REGISTER_TOGETHER => 0,
            true => self.cpus.saturating_sub(running.len()).min(self.ready.len()),
            false => self.ready.len(),
        };
        let wave = self.ready.iter().take(count).filter_map(|worker| worker.group.clone());
        daemon.hold(wave.collect(), false);
        for _ in 0..count {
            let Some(worker) = self.ready.pop_front() else { break };
            self.go(worker, jobs, running);
        }
        let again = admitted.map_or_else(|again| again, |_| Some(Instant::now()));
        again.into_iter().chain(self.elsewhere.first().map(|_| self.elsewhere_at)).min()
    }
}
