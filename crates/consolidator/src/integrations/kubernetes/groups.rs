//! Keeps the daemon's rules in step with the pods.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use api::base::{BadInput, proc_root, runtime};
use api::client::Client;
use api::protocol::rule::Rule;
use api::protocol::{Assignment, Report, Request};
use kube::ResourceExt;

use super::args::AgentArgs;
use super::objects::Pod;
use super::pods::{self, CpuManager, STEM};

/// The daemon lifts its pauses to consider a rule, so one that it has refused is seldom sent again.
const RETRY: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Groups {
    client: Option<Client>,
    /// What this daemon has accepted from us.
    sent: BTreeMap<String, Rule>,
    /// Since when each running pod, by UID, has had no cgroup that we can find.
    unfound: BTreeMap<Option<String>, Instant>,
    /// What it has refused lately, when, and why.
    refused: Vec<(Rule, Instant, String)>,
}

impl Groups {
    /// Returns the pods that cannot have what they ask, and why. They keep what they had.
    pub fn reconcile(
        &mut self,
        pods: Option<Vec<Arc<Pod>>>,
        args: &AgentArgs,
    ) -> anyhow::Result<Vec<(Arc<Pod>, String)>> {
        let dir = runtime::dir();
        let client = self.client.take().map_or_else(|| Client::connect(&dir), Ok);
        let outcome = client.and_then(|mut client| {
            let refusals = self.update(&mut client, pods, args)?;
            self.client = Some(client);
            Ok(refusals)
        });
        if outcome.is_err() {
            *self = Self::default();
            // Without a socket it has been cleared up after, or is only starting.
            if dir.join(runtime::SOCKET).exists() {
                Client::clear_up_in(&dir);
            }
        }
        outcome
    }

    /// A daemon that does not answer is reported by the next [`Self::reconcile`].
    pub fn give_turns(&mut self, assignment: Assignment) {
        self.client
            .iter_mut()
            .for_each(|client| drop(client.ask::<()>(Request::Turns(assignment.clone()))));
    }

    fn update(
        &mut self,
        client: &mut Client,
        pods: Option<Vec<Arc<Pod>>>,
        args: &AgentArgs,
    ) -> anyhow::Result<Vec<(Arc<Pod>, String)>> {
        let report: Report = client.ask(Request::Status)?;
        // Until the pods are known, what the daemon has is the best there is.
        let Some(mut pods) = pods else { return Ok(Vec::new()) };
        pods.retain(|pod| pods::has_opted_in(pod));
        pods.sort_by_key(|pod| pod.creation_timestamp());
        let wanted: BTreeMap<String, String> =
            pods.iter().filter_map(|pod| Some((pods::group_name(pod), pod.uid()?))).collect();
        let mut standing = BTreeSet::new();
        for rule in
            report.rules.into_iter().filter(|rule| rule.name.starts_with(STEM) && !rule.configured)
        {
            // A pod that is made again has its old name, and a new UID.
            match wanted
                .get(&rule.name)
                .is_some_and(|uid| rule.matches.replace('_', "-").contains(uid))
            {
                true => drop(standing.insert(rule.name)),
                false => client.ask(Request::Unregister { name: rule.name })?,
            }
        }
        self.sent.retain(|name, _| standing.contains(name));
        self.refused.retain(|(_, when, _)| when.elapsed() < RETRY);
        let (manager, mut refusals) = (CpuManager::read(&args.cpu_manager_state), Vec::new());
        let cgroups =
            std::cell::LazyCell::new(|| host::pod_cgroups(proc_root(), &args.cgroup_root));
        let unfound = std::mem::take(&mut self.unfound);
        for pod in pods {
            let mut rule = match pods::rule(&pod, &manager, args.trusts(pod.namespace())) {
                Ok(rule) => rule,
                Err(cause) => {
                    refusals.push((pod, cause));
                    continue;
                }
            };
            let known = self.sent.get(&rule.name).and_then(|sent| sent.cgroup.clone());
            // Until its containers start, it has none.
            rule.cgroup =
                known.or_else(|| cgroups.get(&pod.uid()?).map(|dir| dir.display().to_string()));
            if rule.cgroup.is_none() && pods::phase(&pod) == Some("Running") {
                let since = unfound.get(&pod.uid()).copied().unwrap_or_else(Instant::now);
                self.unfound.insert(pod.uid(), since);
                let cause = "its cgroup is not found; the agent needs cgroup v2, and the kubelet's --cgroup-root";
                refusals.extend((since.elapsed() > RETRY).then(|| (pod, cause.into())));
            } else if let Some((.., cause)) =
                self.refused.iter().find(|(refused, ..)| *refused == rule)
            {
                refusals.push((pod, cause.clone()));
            } else if rule.cgroup.is_some() && self.sent.get(&rule.name) != Some(&rule) {
                match client.ask::<Vec<String>>(Request::Rule(rule.clone())) {
                    Ok(_) => drop(self.sent.insert(rule.name.clone(), rule)),
                    Err(error) if error.is::<BadInput>() => {
                        refusals.push((pod, error.to_string()));
                        self.refused.push((rule, Instant::now(), error.to_string()));
                    }
                    Err(error) => return Err(error),
                }
            }
        }
        Ok(refusals)
    }
}
