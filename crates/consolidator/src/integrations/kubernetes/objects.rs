//! The parts of a pod that the agent reads. The whole type would cost memory for each of the
//! node's pods, and minutes of compiling.

use std::net::IpAddr;

use kube::core::{ApiResource, Object};
use serde::Deserialize;

pub type Pod = Object<Spec, Status>;

pub fn pods() -> ApiResource {
    ApiResource::erase::<k8s_openapi::api::core::v1::Pod>(&())
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Spec {
    pub containers: Vec<Container>,
    pub init_containers: Vec<Container>,
    pub host_network: bool,
    pub node_name: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Container {
    pub restart_policy: String,
    pub resources: Resources,
    pub liveness_probe: Option<Probe>,
    pub readiness_probe: Option<Probe>,
    pub startup_probe: Option<Probe>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Resources {
    pub requests: Requests,
}

#[derive(Clone, Debug, Default, Deserialize)]
pub struct Requests {
    pub cpu: Option<String>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Probe {
    pub timeout_seconds: Option<i32>,
}

#[derive(Clone, Debug, Default, Deserialize)]
pub struct Status {
    pub phase: Option<String>,
    #[serde(rename = "podIP")]
    pod_ip: Option<String>,
}

impl Status {
    pub fn address(&self) -> Option<IpAddr> {
        self.pod_ip.as_ref()?.parse().ok()
    }
}
