//! What a pod asks for, by its annotations and its specification.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use api::protocol::rule::Rule;
use kube::ResourceExt;
use scheduler::{Class, Secure};
use serde::Deserialize;
use serde::de::{DeserializeOwned, value};

use super::objects::{Container, Pod, Status};

const PREFIX: &str = "consolidator/";
/// Begins the names of the rules and groups that are ours.
pub const STEM: &str = "k8s:";
const LONGEST_NAME: usize = 64;

/// The kubelet's `cpu_manager_state`.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct CpuManager {
    policy_name: String,
    /// By pod's UID: the CPUs of its containers, and those that it has as a whole.
    entries: BTreeMap<String, serde_json::Value>,
    pod_entries: BTreeMap<String, serde_json::Value>,
    /// Later kubelets have all the above as JSON in this text.
    data: Option<String>,
}

impl CpuManager {
    /// One that is there and cannot be read may be static, and is taken to be.
    pub fn read(path: &Path) -> Self {
        let parse = |bytes: &[u8]| serde_json::from_slice::<Self>(bytes).ok();
        let outer = std::fs::read(path).ok().and_then(|bytes| parse(&bytes));
        let inner = outer.as_ref().and_then(|outer| parse(outer.data.as_ref()?.as_bytes()));
        let state = inner.or(outer).filter(|state| !state.policy_name.is_empty());
        let policy_name = if path.exists() { "static" } else { "none" }.into();
        state.unwrap_or(Self { policy_name, ..Self::default() })
    }

    fn has_given_cores(&self, uid: &str) -> bool {
        self.entries.contains_key(uid) || self.pod_entries.contains_key(uid)
    }
}

pub fn phase(pod: &Pod) -> Option<&str> {
    pod.status.as_ref()?.phase.as_deref()
}

pub fn has_opted_in(pod: &Pod) -> bool {
    !matches!(phase(pod), Some("Succeeded" | "Failed"))
        && pod.annotations().keys().any(|key| key.starts_with(PREFIX))
}

pub fn group_name(pod: &Pod) -> String {
    let mut name = format!("{STEM}{}:{}", pod.namespace().unwrap_or_default(), pod.name_any());
    if name.len() > LONGEST_NAME {
        name = format!("{name:.55}:{:.8}", pod.uid().unwrap_or_default());
    }
    name
}

/// Those that run for as long as the pod does.
fn containers(pod: &Pod) -> impl Iterator<Item = &Container> {
    let sidecars = pod.spec.init_containers.iter().filter(|init| init.restart_policy == "Always");
    pod.spec.containers.iter().chain(sidecars)
}

/// A quarter of its shortest probe's timeout, or of the time that it has been given to end in: either may
/// take more than one turn.
fn longest_pause(pod: &Pod) -> Option<Duration> {
    let probes = containers(pod)
        .flat_map(|c| [&c.liveness_probe, &c.readiness_probe, &c.startup_probe])
        .flatten();
    let timeouts = probes.map(|probe| i64::from(probe.timeout_seconds.unwrap_or(1)));
    let seconds = timeouts.chain(pod.metadata.deletion_grace_period_seconds).min()?.clamp(1, 1200);
    Some(Duration::from_secs(seconds as u64) / 4)
}

/// The API server gives a quantity in its shortest form: whole CPUs, or thousandths.
fn requested_cpus(pod: &Pod) -> Result<u32, String> {
    let requests =
        containers(pod).filter_map(|container| container.resources.requests.cpu.as_ref());
    let thousandths = requests.map(|request| match request.strip_suffix('m') {
        Some(number) => number.parse::<u32>().ok().map(u64::from),
        None => request.parse::<u32>().ok().map(|cpus| u64::from(cpus) * 1000),
    });
    let all = thousandths.sum::<Option<u64>>().filter(|all| *all > 0);
    all.and_then(|all| all.div_ceil(1000).try_into().ok())
        .ok_or_else(|| "strict needs a CPU request".into())
}

/// A pod's author may point the daemon at that pod, and at nothing else. `None` until it has an address.
fn source(pod: &Pod, text: &str) -> Result<Option<String>, String> {
    let form =
        "give a port of the pod, with no host, as in http://:9090/metrics#METRIC or tcp://:6379";
    let (scheme, rest) = text
        .split_once("://:")
        .filter(|(scheme, _)| ["http", "tcp", "memcached"].contains(scheme))
        .ok_or(form)?;
    let (port, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
    let port: u16 = port.parse().map_err(|_| form)?;
    if pod.spec.host_network {
        return Err("the ports of a pod with hostNetwork are the node's".into());
    }
    let address = pod.status.as_ref().and_then(Status::address);
    Ok(address.map(|address| format!("{scheme}://{}{path}", SocketAddr::new(address, port))))
}

fn word<T: DeserializeOwned>(text: &str) -> Result<T, String> {
    T::deserialize(value::StrDeserializer::<value::Error>::new(text))
        .map_err(|error| error.to_string())
}

/// The pod's rule, but for its cgroup. It gives every option, so that it replaces an earlier one.
/// A pod that is not `trusted` may not take from others.
pub fn rule(pod: &Pod, manager: &CpuManager, trusted: bool) -> Result<Rule, String> {
    // Its cgroup is named after that annotation, which anyone who may make a pod can forge.
    if pod.annotations().contains_key("kubernetes.io/config.mirror") {
        return Err("a static pod cannot opt in; give its cgroup a rule in the config".into());
    }
    let mut rule = Rule {
        name: group_name(pod),
        weight: Some(1.0),
        max_pause: longest_pause(pod),
        cpus: Some(0),
        slo: Some(Duration::ZERO),
        slo_quantile: Some(api::protocol::options::QUANTILE),
        peak_load: Some(0.0),
        secure: Some(Secure::Off),
        tenant: pod.namespace(),
        ..Rule::default()
    };
    let mut awaits_address = false;
    for (key, text) in pod
        .annotations()
        .iter()
        .filter_map(|(key, text)| Some((key.strip_prefix(PREFIX)?, text.trim())))
    {
        let number = || text.parse::<f64>().map(Some).map_err(|_| "it must be a number".to_owned());
        let mut take = || {
            match (key, text) {
                ("class", _) => rule.class = Some(word(text)?),
                ("weight", _) => rule.weight = number()?,
                ("cpu-policy", "strict") => rule.cpus = Some(requested_cpus(pod)?),
                ("cpu-policy", "standard") | ("gang", _) => {}
                ("cpu-policy", _) => return Err("it must be strict or standard".into()),
                ("secure", _) => rule.secure = Some(word(text)?),
                ("slo", _) => rule.slo = Some(humantime::parse_duration(text).map_err(|e| e.to_string())?),
                ("slo-source", _) => {
                    rule.slo_source = source(pod, text)?;
                    awaits_address = rule.slo_source.is_none();
                }
                ("slo-quantile", _) => rule.slo_quantile = number()?,
                ("peak-load", _) => rule.peak_load = number()?,
                _ => return Err("it is none of class, weight, gang, cpu-policy, secure, slo, slo-source, slo-quantile and peak-load".into()),
            }
            Ok(())
        };
        take().map_err(|cause: String| format!("annotation {PREFIX}{key}: {cause:.300}"))?;
    }
    let has_slo = rule.slo != Some(Duration::ZERO);
    rule.class.get_or_insert(if has_slo { Class::Latency } else { Class::Batch });
    if manager.policy_name == "static" && pod.uid().is_some_and(|uid| manager.has_given_cores(&uid))
    {
        // The kubelet has given it cores of its own.
        rule.cpus = Some(0);
    }
    let takes_cores = has_slo || rule.cpus != Some(0) || rule.secure == Some(Secure::Full);
    let takes_time = rule.secure != Some(Secure::Off)
        || rule.class == Some(Class::Latency)
        || rule.weight > Some(1.0);
    let names_a_gang = pod.annotations().contains_key(&format!("{PREFIX}gang"));
    if !trusted && (takes_cores || takes_time || names_a_gang) {
        return Err("this namespace may ask only for the batch class, and a weight up to 1".into());
    }
    if takes_cores && manager.policy_name == "static" {
        return Err(
            "the kubelet's static CPU manager assigns this node's cores, so cpu-policy, slo and \
                    secure: full cannot; ask it for cores, with a Guaranteed pod and whole CPUs"
                .into(),
        );
    }
    if awaits_address {
        rule.slo = Some(Duration::ZERO);
    }
    api::protocol::options::check(&rule.spec())
        .map_err(|error| format!("bad annotations: {error}"))?;
    Ok(rule)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_version_of_the_cpu_managers_state_is_read_and_an_unknown_one_is_taken_for_static() {
        let file = tempfile::NamedTempFile::new().unwrap();
        for (text, policy, has_cores) in [
            (r#"{"policyName":"none"}"#, "none", false),
            (r#"{"policyName":"static","entries":{"u":{"c":"1"}}}"#, "static", true),
            (r#"{"data":"{\"policyName\":\"static\",\"podEntries\":{\"u\":{}}}"}"#, "static", true),
            (r#"{"checksum":1}"#, "static", false),
        ] {
            std::fs::write(&file, text).unwrap();
            let state = CpuManager::read(file.path());
            assert_eq!((&*state.policy_name, state.has_given_cores("u")), (policy, has_cores));
        }
    }
}
