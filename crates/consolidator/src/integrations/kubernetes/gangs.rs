//! The pods of one job are one gang across nodes. Every agent sees the same pods, and works out the same turns.

use std::collections::BTreeMap;
use std::sync::Arc;

use kube::ResourceExt;
use scheduler::Turn;

use super::objects::Pod;
use super::pods;
use crate::integrations::turns;

/// What a pod has in common with the other pods of its job, if that is a parallel one.
pub fn gang(pod: &Pod) -> Option<String> {
    let (annotations, labels) = (pod.annotations(), pod.labels());
    let is_indexed = annotations.contains_key("batch.kubernetes.io/job-completion-index");
    let indexed = labels.get("batch.kubernetes.io/job-name").filter(|_| is_indexed);
    let names = [
        annotations.get("consolidator/gang"),
        labels.get("training.kubeflow.org/job-name"),
        indexed,
    ];
    let (kind, name) =
        names.into_iter().enumerate().find_map(|(kind, name)| Some((kind, name?)))?;
    Some(format!("{}/{kind}/{name}", pod.namespace()?))
}

/// By group's name: the turns of this `node`'s pods whose gangs span nodes. `all` are the cluster's running pods.
pub fn turns(all: &[Arc<Pod>], node: &str) -> BTreeMap<String, Option<Turn>> {
    let ours = all.iter().filter(|pod| pods::has_opted_in(pod));
    let job = |pod: &Pod| gang(pod).or_else(|| pod.uid());
    let mut jobs: BTreeMap<Option<String>, Vec<&str>> = BTreeMap::new();
    for pod in ours.clone() {
        jobs.entry(job(pod)).or_default().push(&pod.spec.node_name);
    }
    let turns = turns::assign(&jobs);
    let here = ours.filter(|pod| pod.spec.node_name == node);
    here.filter_map(|pod| Some((pods::group_name(pod), *turns.get(&job(pod))?))).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn worker(job: &str, node: &str) -> Arc<Pod> {
        let metadata = json!({"name": format!("{job}-{node}"), "namespace": "lab", "uid": format!("{job}{node}"),
            "labels": {"training.kubeflow.org/job-name": job}, "annotations": {"consolidator/class": "batch"}});
        let pod = json!({"metadata": metadata, "spec": {"nodeName": node}});
        Arc::new(serde_json::from_value(pod).expect("a pod"))
    }

    #[test]
    fn the_workers_of_an_mpi_job_get_one_turn_on_every_node() {
        let all = [worker("a", "x"), worker("b", "x"), worker("b", "y"), worker("a", "y")];
        for node in ["x", "y"] {
            let expected =
                json!({format!("k8s:lab:a-{node}"): "1/2", format!("k8s:lab:b-{node}"): "2/2"});
            assert_eq!(json!(turns(&all, node)), expected);
        }
    }
}
