//! The agent's arguments.

use std::path::PathBuf;

#[derive(clap::Args)]
pub struct AgentArgs {
    /// This node's name
    #[arg(long)]
    pub node: String,
    /// Allow more than the batch class and a weight up to 1, such as a gang, only in these namespaces [default: in all]
    #[arg(long, value_name = "NAMESPACE", value_delimiter = ',')]
    pub trust: Vec<String>,
    /// The cgroup below which the kubelet's are
    #[arg(long, value_name = "PATH", default_value = "/")]
    pub cgroup_root: String,
    /// The state of the kubelet's CPU manager
    #[arg(long, value_name = "FILE", default_value = "/var/lib/kubelet/cpu_manager_state")]
    pub cpu_manager_state: PathBuf,
}

impl AgentArgs {
    /// Whether the pods of this namespace may take from others.
    pub fn trusts(&self, namespace: Option<String>) -> bool {
        self.trust.is_empty() || namespace.is_some_and(|name| self.trust.contains(&name))
    }
}
