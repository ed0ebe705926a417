//! `slurm-agent`: has this node's daemon make a group of each of Slurm's jobs, and gives it their turns.
//!
//! Time is cut into periods on the wall clock. Each node fetches the list at a moment of its own within
//! a period, works out the turns as they stood when that began, and puts them in force as it ends. So
//! the nodes change their turns together, and do not all ask at once.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, SystemTime};

use api::base::{BadInput, Format, print_report, proc_root, row, runtime, table, warn};
use api::client::Client;
use api::protocol::{Assignment, Report, Request};
use host::SlurmSteps;
use scheduler::Turn;

use super::jobs::{self, Listing};
use super::task;

/// Within each second: when the list may be fetched, and when turns are sent, which is in the middle of one.
const FETCH_AT: Duration = Duration::from_millis(50);
const SEND_AT: Duration = Duration::from_millis(900);
const LEASE: Duration = Duration::from_secs(3);

fn wall() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

struct View {
    listing: Listing,
    fetched: u64,
    period: u64,
}

#[derive(Default)]
struct Agent {
    view: Option<View>,
    /// The second as of which these were worked out.
    turns: Option<(u64, BTreeMap<u32, Option<Turn>>)>,
    /// When a request last failed, and why.
    failure: Option<(u64, String)>,
    /// The daemon, and the tasks that it has been told of.
    served: (u32, BTreeSet<i32>),
    /// It spreads the nodes' requests over the first half of a period.
    lot: u64,
}

impl Agent {
    fn refresh(&mut self, second: u64) {
        let period = self.view.as_ref().map_or(1, |view| view.period);
        let asked = self
            .view
            .as_ref()
            .map(|view| view.fetched)
            .max(self.failure.as_ref().map(|(at, _)| *at));
        let is_due = second % period >= self.lot % period.div_ceil(2);
        if !is_due || asked.is_some_and(|at| at / period == second / period) {
            return;
        }
        match Listing::fetch() {
            Ok(mut listing) => {
                let before = self.view.take();
                let is_new = |line: &&String| {
                    before.as_ref().is_none_or(|view| !view.listing.unread.contains(line))
                };
                listing.unread.iter().filter(is_new).for_each(warn);
                if let Some(view) = before.filter(|view| second <= view.fetched + 2 * period) {
                    listing.recall(&view.listing, second);
                }
                self.view = Some(View { period: listing.period(), listing, fetched: second });
                self.failure = None;
            }
            Err(error) => self.failure = Some((second, format!("{error:#}"))),
        }
    }

    /// Registers the tasks that this daemon has not been told of, and returns whether there were any. Where
    /// one machine has several nodes, each agent is given its node's name as `scontrol` is.
    fn pick_up(
        &mut self,
        client: &mut Client,
        daemon: u32,
        steps: &mut SlurmSteps,
    ) -> anyhow::Result<bool> {
        const NODE: &str = "SLURMD_NODENAME";
        let (node, mut tasks) = (std::env::var(NODE).ok(), steps.tasks());
        tasks.retain(|task| node.is_none() || task.environment.get(NODE) == node.as_ref());
        let (served, told) = &self.served;
        let new =
            Vec::from_iter(tasks.iter().filter(|it| *served != daemon || !told.contains(&it.pid)));
        for task in &new {
            match task::register(client, task) {
                // A task may have ended, or be in a group already.
                Err(error) if !error.is::<BadInput>() => return Err(error),
                _ => {}
            }
        }
        self.served = (daemon, tasks.iter().map(|task| task.pid).collect());
        Ok(!new.is_empty())
    }

    /// The turns for the second after this one. `None` if the list is too old to tell them.
    fn turns_after(&mut self, second: u64) -> Option<&BTreeMap<u32, Option<Turn>>> {
        let view = self.view.as_ref()?;
        let as_of = ((second + 1) / view.period).saturating_sub(1) * view.period;
        if self.turns.as_ref().is_none_or(|(at, _)| *at != as_of) {
            self.turns = (view.fetched >= as_of).then(|| (as_of, view.listing.turns(as_of)));
        }
        self.turns.as_ref().map(|(_, turns)| turns)
    }

    fn pass_second(&mut self, client: &mut Client, steps: &mut SlurmSteps) -> anyhow::Result<()> {
        let second = wall().as_secs();
        let mut report: Report = client.ask(Request::Status)?;
        if self.pick_up(client, report.daemon_pid, steps)? {
            report = client.ask(Request::Status)?;
        }
        let groups = &report.status.groups;
        let is_local = |job: &u32| self.view.as_ref().is_some_and(|it| it.listing.is_local(*job));
        let wide: Vec<u32> = groups
            .iter()
            .filter_map(|group| jobs::job_of(&group.status.name))
            .filter(|job| !is_local(job))
            .collect();
        // A job that has its node to itself needs no turn there.
        let is_needed = !wide.is_empty() && groups.len() > 1;
        if is_needed {
            self.refresh(second);
        }
        let trouble = self.failure.clone().filter(|_| is_needed).map(|(_, cause)| cause);
        let known = self.turns_after(second).filter(|_| is_needed);
        let turn = |job: &u32| match known {
            Some(turns) => Some((jobs::group_name(*job), *turns.get(job)?)),
            None => trouble.as_ref().map(|_| (jobs::group_name(*job), None)),
        };
        let turns = wide.iter().filter_map(turn).collect();
        let trouble = trouble.filter(|_| known.is_none());
        std::thread::sleep(
            (Duration::from_secs(second) + SEND_AT).saturating_sub(wall()).min(SEND_AT),
        );
        client.ask(Request::Turns(Assignment::new(turns, LEASE, trouble)))
    }
}

pub fn main() -> anyhow::Result<()> {
    let mut agent = Agent { lot: RandomState::new().hash_one(()), ..Agent::default() };
    let (mut steps, mut trouble) = (SlurmSteps::new(proc_root()), None);
    loop {
        let past = Duration::from_nanos(wall().subsec_nanos().into());
        std::thread::sleep(Duration::from_secs(1) + FETCH_AT - past);
        let outcome = Client::connect(&runtime::dir())
            .and_then(|mut client| agent.pass_second(&mut client, &mut steps));
        let cause = outcome.err().map(|error| format!("no turns are given: {error:#}"));
        if std::mem::replace(&mut trouble, cause) != trouble {
            warn(trouble.as_deref().unwrap_or("the daemon answers"));
        }
    }
}

/// Prints the turns that the jobs would have now.
pub fn show(format: Format) -> anyhow::Result<()> {
    let listing = Listing::fetch()?;
    listing.unread.iter().for_each(warn);
    let turns = BTreeMap::from([("turns", listing.turns(wall().as_secs() + 1))]);
    print_report(format, &turns, |all| {
        let each = all
            .values()
            .flatten()
            .map(|(job, turn)| row![job, turn.map_or("none".into(), String::from)]);
        table([row!["job", "turn"]].into_iter().chain(each))
    })
}
