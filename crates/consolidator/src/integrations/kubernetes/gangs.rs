//! The pods of one job are one gang across nodes. Every agent sees the same pods, and works out the same turns.

use std::collections::BTreeMap;
use std::sync::Arc;

use kube::ResourceExt;
use scheduler::Turn;

use super::args::AgentArgs;
use super::objects::Pod;
use super::pods;
use crate::integrations::turns;

const ANNOTATION: &str = "consolidator/gang";
/// The labels that name a whole parallel job, widest first: a JobSet has a Job for each role. None changes as a
/// job restarts, which would reorder other jobs' turns.
const LABELS: [&str; 4] = [
    "jobset.sigs.k8s.io/jobset-name",
    "leaderworkerset.sigs.k8s.io/group-key",
    "training.kubeflow.org/job-name",
    "volcano.sh/job-name",
];

/// What a pod has in common with the other pods of its job, if that is a parallel one. Only where its namespace
/// is trusted may it name that itself.
pub fn gang(pod: &Pod, args: &AgentArgs) -> Option<String> {
    let (annotations, labels) = (pod.annotations(), pod.labels());
    let is_indexed = annotations.contains_key("batch.kubernetes.io/job-completion-index");
    let indexed = labels.get("batch.kubernetes.io/job-name").filter(|_| is_indexed);
    let named = annotations.get(ANNOTATION).filter(|_| args.trusts(pod.namespace()));
    let names = [named].into_iter().chain(LABELS.map(|label| labels.get(label))).chain([indexed]);
    let (kind, name) = names.enumerate().find_map(|(kind, name)| Some((kind, name?)))?;
    Some(format!("{}/{kind}/{name}", pod.namespace()?))
}

/// By group's name: the turns of this node's pods whose gangs span nodes. `all` are the cluster's running pods.
pub fn turns(all: &[Arc<Pod>], args: &AgentArgs) -> BTreeMap<String, Option<Turn>> {
    let ours = all.iter().filter(|pod| pods::has_opted_in(pod));
    let job = |pod: &Pod| gang(pod, args).or_else(|| pod.uid());
    let mut jobs: BTreeMap<Option<String>, Vec<&str>> = BTreeMap::new();
    for pod in ours.clone() {
        jobs.entry(job(pod)).or_default().push(&pod.spec.node_name);
    }
    let turns = turns::assign(&jobs);
    let here = ours.filter(|pod| pod.spec.node_name == args.node);
    here.filter_map(|pod| Some((pods::group_name(pod), *turns.get(&job(pod))?))).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn pod(name: &str, node: &str, labels: Value, annotations: Value) -> Arc<Pod> {
        let metadata = json!({"name": format!("{name}-{node}"), "namespace": "lab",
            "uid": format!("{name}{node}"), "labels": labels, "annotations": annotations});
        let pod = json!({"metadata": metadata, "spec": {"nodeName": node}});
        Arc::new(serde_json::from_value(pod).expect("a pod"))
    }

    fn agent(node: &str, trust: &[&str]) -> AgentArgs {
        let trust = trust.iter().map(|name| name.to_string()).collect();
        AgentArgs {
            node: node.into(),
            trust,
            cgroup_root: "/".into(),
            cpu_manager_state: "".into(),
        }
    }

    #[test]
    fn the_pods_of_a_job_get_one_turn_on_every_node_though_each_role_is_a_job_of_its_own() {
        for label in LABELS {
            let worker = |job: &str, node: &str| {
                let labels =
                    json!({label: job, "batch.kubernetes.io/job-name": format!("{job}{node}")});
                let annotations = json!({"consolidator/class": "batch",
                    "batch.kubernetes.io/job-completion-index": "0"});
                pod(job, node, labels, annotations)
            };
            let all = [worker("a", "x"), worker("b", "x"), worker("b", "y"), worker("a", "y")];
            for node in ["x", "y"] {
                let expected =
                    json!({format!("k8s:lab:a-{node}"): "1/2", format!("k8s:lab:b-{node}"): "2/2"});
                assert_eq!(json!(turns(&all, &agent(node, &[]))), expected, "{label}");
            }
        }
    }

    #[test]
    fn only_a_trusted_namespace_names_its_own_gangs() {
        let all = ["x", "y"].map(|node| pod("a", node, json!({}), json!({ANNOTATION: "ours"})));
        let given = |trust| {
            (
                turns(&all, &agent("x", &[trust])).len(),
                gang(&all[0], &agent("x", &[trust])).is_some(),
            )
        };
        assert_eq!(["lab", "other"].map(given), [(1, true), (0, false)]);
        let refusal = pods::rule(&all[0], &Default::default(), false).unwrap_err();
        assert!(refusal.contains("this namespace may ask only"), "{refusal}");
    }
}
