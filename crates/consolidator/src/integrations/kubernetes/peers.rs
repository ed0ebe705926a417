//! Watches the whole cluster's running pods. Only a node that has a pod of a gang does so.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use api::protocol::Assignment;
use futures_util::StreamExt;
use kube::runtime::{WatchStreamExt, reflector, watcher};
use kube::{Api, ResourceExt};
use scheduler::Turn;
use tokio::task::JoinHandle;

use super::objects::{self, Pod};
use super::{gangs, pods};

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
        let changes = watcher(all, watcher::Config::default().fields("status.phase=Running"));
        // Only a pod's names and its node are read.
        let slim = |pod: &mut Pod| {
            pod.managed_fields_mut().clear();
            (pod.spec.containers, pod.spec.init_containers) = Default::default();
        };
        let watch = tokio::spawn(async move {
            let mut changes = std::pin::pin!(changes.modify(slim).reflect(writer));
            while let Some(Ok(change)) = changes.next().await {
                let is_whole =
                    !matches!(change, watcher::Event::Init | watcher::Event::InitApply(_));
                current.store(is_whole, Ordering::Relaxed);
            }
            current.store(false, Ordering::Relaxed);
            tokio::time::sleep(RETRY).await;
        });
        Self { store, is_current, watch }
    }

    /// Whether it has failed, and it is time for a new one. A watch that recovered by itself would not say so.
    pub fn is_spent(&self) -> bool {
        self.watch.is_finished()
    }

    /// `local` are this node's pods of gangs. While the view is in doubt, none of them is paused.
    pub fn assignment(&self, local: &[Arc<Pod>], node: &str) -> Assignment {
        if self.is_current.load(Ordering::Relaxed) {
            return Assignment::new(gangs::turns(&self.store.state(), node), LEASE, None);
        }
        let turns: BTreeMap<String, Option<Turn>> =
            local.iter().map(|pod| (pods::group_name(pod), None)).collect();
        Assignment::new(turns, LEASE, Some("the cluster's pods are not known".into()))
    }
}

impl Drop for Peers {
    fn drop(&mut self) {
        self.watch.abort();
    }
}
