//! `slurm-agent`: gives this node's daemon the turns of Slurm's jobs, and picks up the jobs that it has missed.
//!
//! Time is cut into periods on the wall clock. Each node fetches the list at a moment of its own within
//! a period, works out the turns as they stood when that began, and puts them in force as it ends. So
//! the nodes change their turns together, and do not all ask at once.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, SystemTime};

use api::base::{BadInput, Format, print_report, row, runtime, table, warn};
use api::client::Client;
use api::protocol::{Assignment, Registration, Report, Request};
use scheduler::Turn;

use super::jobs::{self, Listing};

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
    /// The daemon whose missed jobs have been picked up.
    served: Option<u32>,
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
            Ok(listing) => {
                self.view = Some(View { period: listing.period(), listing, fetched: second });
                self.failure = None;
            }
            Err(error) => self.failure = Some((second, format!("{error:#}"))),
        }
    }

    /// Registers the jobs that began while the daemon was down.
    fn pick_up(&mut self, client: &mut Client, second: u64) -> anyhow::Result<bool> {
        let running = jobs::processes()?;
        if !running.is_empty() {
            self.refresh(second);
        }
        for (job, pids) in running {
            let Some(spans_nodes) =
                self.view.as_ref().and_then(|view| view.listing.spans_nodes(job))
            else {
                return Ok(false);
            };
            for pid in pids {
                let (name, pids) = (jobs::group_name(job), vec![pid]);
                let task = Registration {
                    name,
                    pids,
                    spans_nodes,
                    in_place: true,
                    ..Registration::default()
                };
                match client.ask::<Vec<String>>(Request::Register(task)) {
                    // A task may have ended, or have been registered already.
                    Err(error) if !error.is::<BadInput>() => return Err(error),
                    _ => {}
                }
            }
        }
        Ok(true)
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

    fn pass_second(&mut self, client: &mut Client) -> anyhow::Result<()> {
        let second = wall().as_secs();
        let report: Report = client.ask(Request::Status)?;
        if self.served != Some(report.daemon_pid) && self.pick_up(client, second)? {
            self.served = Some(report.daemon_pid);
        }
        let groups = &report.status.groups;
        let is_local = |job: &u32| {
            self.view.as_ref().and_then(|view| view.listing.spans_nodes(*job)) == Some(false)
        };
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
    let mut trouble = None;
    loop {
        let past = Duration::from_nanos(wall().subsec_nanos().into());
        std::thread::sleep(Duration::from_secs(1) + FETCH_AT - past);
        let outcome =
            Client::connect(&runtime::dir()).and_then(|mut client| agent.pass_second(&mut client));
        let cause = outcome.err().map(|error| format!("no turns are given: {error:#}"));
        if std::mem::replace(&mut trouble, cause) != trouble {
            warn(trouble.as_deref().unwrap_or("the daemon answers"));
        }
    }
}

/// Prints the turns that the jobs would have now.
pub fn show(format: Format) -> anyhow::Result<()> {
    let turns = Listing::fetch()?.turns(wall().as_secs() + 1);
    let turns = BTreeMap::from([("turns", turns)]);
    print_report(format, &turns, |all| {
        let each = all
            .values()
            .flatten()
            .map(|(job, turn)| row![job, turn.map_or("none".into(), String::from)]);
        table([row!["job", "turn"]].into_iter().chain(each))
    })
}
