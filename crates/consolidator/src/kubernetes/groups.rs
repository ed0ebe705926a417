//! Keeps the daemon's rules in step with the pods.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use super::AgentArgs;
use super::pods::{self, CpuManager, STEM};
use crate::client::Client;
use crate::input::BadInput;
use crate::protocol::{Report, Request};
use crate::rule::Rule;
use crate::{proc_root, runtime};

#[derive(Default)]
pub struct Groups {
    client: Option<Client>,
    /// What this daemon has accepted from us.
    sent: BTreeMap<String, Rule>,
}

impl Groups {
    /// Returns the pods that cannot have what they ask, and why. They keep what they had.
    pub fn reconcile(
        &mut self,
        pods: Option<Vec<Arc<Pod>>>,
        args: &AgentArgs,
    ) -> anyhow::Result<Vec<(Arc<Pod>, String)>> {
        let mut client = self.client.take().map_or_else(|| Client::connect(&runtime::dir()), Ok)?;
        let outcome = self.update(&mut client, pods, args);
        match outcome {
            Ok(_) => self.client = Some(client),
            Err(_) => {
                self.sent.clear();
                client.clear_up();
            }
        }
        outcome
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
        let (manager, mut refusals) = (CpuManager::read(&args.cpu_manager_state), Vec::new());
        let cgroups =
            std::cell::LazyCell::new(|| host::pod_cgroups(proc_root(), &args.cgroup_root));
        for pod in pods {
            let trusted = args.trust.is_empty()
                || pod.namespace().is_some_and(|space| args.trust.contains(&space));
            let mut rule = match pods::rule(&pod, &manager, trusted) {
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
            if rule.cgroup.is_some() && self.sent.get(&rule.name) != Some(&rule) {
                match client.ask::<Vec<String>>(Request::Rule(rule.clone())) {
                    Ok(_) => drop(self.sent.insert(rule.name.clone(), rule)),
                    Err(error) if error.is::<BadInput>() => refusals.push((pod, error.to_string())),
                    Err(error) => return Err(error),
                }
            }
        }
        Ok(refusals)
    }
}
