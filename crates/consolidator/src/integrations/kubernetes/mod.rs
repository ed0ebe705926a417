//! `kubernetes`: watches this node's pods, and has the daemon make a group of each that opts in.

pub mod args;
mod gangs;
mod groups;
mod objects;
mod peers;
mod pods;
mod watch;

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Context;
use api::base::warn;
use api::protocol::Assignment;
use futures_util::future::OptionFuture;
use futures_util::{FutureExt, StreamExt};
use k8s_openapi::api::core::v1::{Event, EventSource};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time};
use kube::runtime::{WatchStreamExt, reflector, watcher};
use kube::{Api, Resource, ResourceExt};
use tokio::signal::unix::{SignalKind, signal};

use args::AgentArgs;
use groups::Groups;
use objects::Pod;
use peers::Peers;

/// How often the daemon is looked at, and pods that have not started yet are looked for.
const TICK: Duration = Duration::from_secs(1);
const LONGEST_WAIT: Duration = Duration::from_secs(8);
const EVENT_PATIENCE: Duration = Duration::from_millis(500);

async fn tell(client: &kube::Client, node: &str, pod: &Pod, cause: &str) -> anyhow::Result<()> {
    let (component, now) =
        (Some("consolidator".to_owned()), Some(Time(k8s_openapi::jiff::Timestamp::now())));
    let event = Event {
        metadata: ObjectMeta {
            generate_name: Some("consolidator-".into()),
            ..ObjectMeta::default()
        },
        involved_object: pod.object_ref(&objects::pods()),
        type_: Some("Warning".into()),
        reason: Some("Refused".into()),
        message: Some(cause.into()),
        source: Some(EventSource { component, host: Some(node.into()) }),
        first_timestamp: now.clone(),
        last_timestamp: now,
        ..Event::default()
    };
    let events = Api::<Event>::namespaced(client.clone(), &pod.namespace().unwrap_or_default());
    tokio::time::timeout(EVENT_PATIENCE, events.create(&Default::default(), &event)).await??;
    Ok(())
}

async fn serve(args: &AgentArgs) -> anyhow::Result<()> {
    let client = watch::client().await?;
    let ours = watch::config(&format!("spec.nodeName={}", args.node));
    // After an outage or an expired watch it lists again, and the store changes only once that is whole.
    let writer = reflector::store::Writer::new(objects::pods());
    let (store, all) = (writer.as_reader(), Api::<Pod>::all_with(client.clone(), &objects::pods()));
    // The client's own back-off starts afresh with each attempt to list, so it would ask every second.
    let mut wait = TICK;
    let changes = watcher(all, ours).reflect(writer).then(move |change| {
        let pause = change.as_ref().err().map(|error| {
            warn(format!("{error}; trying again"));
            watch::about(wait)
        });
        wait = match change {
            Err(_) => (wait * 2).min(LONGEST_WAIT),
            Ok(watcher::Event::Init | watcher::Event::InitApply(_)) => wait,
            Ok(_) => TICK,
        };
        OptionFuture::from(pause.map(tokio::time::sleep))
    });
    let (mut changes, mut ticks) = (std::pin::pin!(changes), tokio::time::interval(TICK));
    let mut terminate = signal(SignalKind::terminate())?;
    let (mut groups, mut told, mut trouble) = (Groups::default(), BTreeMap::new(), None);
    let mut peers = None;
    loop {
        tokio::select! {
            _ = terminate.recv() => return Ok(()),
            _ = ticks.tick() => {}
            change = changes.next() => {
                change.context("the watch has ended")?;
                continue;
            }
        }
        let pods = store.wait_until_ready().now_or_never().map(|_| store.state());
        let mut in_gangs = pods.clone().unwrap_or_default();
        in_gangs.retain(|pod| pods::has_opted_in(pod) && gangs::gang(pod, args).is_some());
        let outcome = groups
            .reconcile(pods, args)
            .map_err(|error| format!("the daemon does not answer: {error:#}"));
        if std::mem::replace(&mut trouble, outcome.clone().err()) != trouble {
            warn(trouble.as_deref().unwrap_or("the daemon answers"));
        }
        let Ok(refusals) = outcome else { continue };
        if in_gangs.is_empty() && peers.is_some() {
            groups.give_turns(Assignment::new(BTreeMap::new(), TICK, None));
        }
        peers = (!in_gangs.is_empty()).then(|| {
            peers
                .take()
                .filter(|peers: &Peers| !peers.is_spent())
                .unwrap_or_else(|| Peers::watch(&client))
        });
        peers.iter().for_each(|peers| groups.give_turns(peers.assignment(&in_gangs, args)));
        told.retain(|uid, _| refusals.iter().any(|(pod, _)| pod.uid() == *uid));
        for (pod, cause) in refusals {
            if told.get(&pod.uid()) != Some(&cause) {
                match tell(&client, &args.node, &pod, &cause).await {
                    Ok(()) => drop(told.insert(pod.uid(), cause)),
                    Err(error) => warn(format!(
                        "cannot tell {} that {cause}: {error}",
                        pods::group_name(&pod)
                    )),
                }
            }
        }
    }
}

pub fn main(args: &AgentArgs) -> anyhow::Result<()> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(serve(args))
}
