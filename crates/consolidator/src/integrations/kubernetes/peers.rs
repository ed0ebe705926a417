//! Watches the whole cluster's running pods. Only a node that has a pod of a gang does so.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use api::base::warn;
use api::protocol::Assignment;
use futures_util::StreamExt;
use kube::runtime::{WatchStreamExt, reflector, watcher};
use kube::{Api, ResourceExt};
use scheduler::Turn;
use tokio::task::JoinHandle;

use super::args::AgentArgs;
use super::objects::{self, Pod};
use super::{gangs, pods, watch};

const LEASE: Duration = Duration::from_secs(5);
const RETRY: Duration = Duration::from_secs(10);

pub struct Peers {
    store: reflector::Store<Pod>,
    /// The store is whole, and the watch has not failed since.
    is_current: Arc<AtomicBool>,
    watch: JoinHandle<()>,
}

impl Peers {
    pub fn watch(client: &kube::Client) -> Self {
        let all = Api::<Pod>::all_with(client.clone(), &objects::pods());
        let (writer, is_current) =
            (reflector::store::Writer::new(objects::pods()), Arc::new(AtomicBool::new(false)));
        let (store, current) = (writer.as_reader(), is_current.clone());
        let changes = watcher(all, watch::config("status.phase=Running"));
        // Only a pod's names and its node are read.
        let slim = |pod: &mut Pod| {
            pod.managed_fields_mut().clear();
            if !pods::has_opted_in(pod) {
                (pod.metadata.labels, pod.metadata.annotations) = (None, None);
            }
            (pod.spec.containers, pod.spec.init_containers) = Default::default();
        };
        let watch = tokio::spawn(async move {
            let mut changes = std::pin::pin!(changes.modify(slim).reflect(writer));
            let said =
                |error: &watcher::Error| warn(format!("the cluster's pods are not known: {error}"));
            while let Some(Ok(change)) = changes.next().await.map(|it| it.inspect_err(said)) {
                let is_whole =
                    !matches!(change, watcher::Event::Init | watcher::Event::InitApply(_));
                current.store(is_whole, Ordering::Relaxed);
            }
            current.store(false, Ordering::Relaxed);
            tokio::time::sleep(watch::about(RETRY)).await;
        });
        Self { store, is_current, watch }
    }

    /// Whether it has failed, and it is time for a new one. A watch that recovered by itself would not say so.
    pub fn is_spent(&self) -> bool {
        self.watch.is_finished()
    }

    /// `local` are this node's pods of gangs. None of them is paused while the view is in doubt, or lacks it.
    pub fn assignment(&self, local: &[Arc<Pod>], args: &AgentArgs) -> Assignment {
        let is_current = self.is_current.load(Ordering::Relaxed);
        let all = if is_current { self.store.state() } else { Vec::new() };
        let unknown =
            local.iter().filter(|pod| !all.iter().any(|it| it.metadata.uid == pod.metadata.uid));
        let mut turns: BTreeMap<String, Option<Turn>> = gangs::turns(&all, args);
        turns.extend(unknown.map(|pod| (pods::group_name(pod), None)));
        Assignment::new(
            turns,
            LEASE,
            (!is_current).then(|| "the cluster's pods are not known".into()),
        )
    }
}

impl Drop for Peers {
    fn drop(&mut self) {
        self.watch.abort();
    }
}
