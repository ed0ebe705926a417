//! Tells a container's cgroup by its name, and finds what its runtime calls the container.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use crate::cgroup;
use crate::procfs::process::Process;
use crate::procfs::procs::Procs;

/// Docker is given this long to answer, and is asked no more often while it leaves a name out.
const ASK_EVERY: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Runtime {
    Docker,
    Podman,
}

/// The runtime and the container's id, under the systemd and the cgroupfs drivers of both.
pub(crate) fn identify(dir: &Path) -> Option<(Runtime, &str)> {
    let name = cgroup::name(dir);
    let name = name.strip_suffix(".scope").unwrap_or(name);
    let (runtime, id) = match name.rsplit_once('-') {
        Some(("docker", id)) => (Runtime::Docker, id),
        Some(("libpod" | "libpod-payload", id)) => (Runtime::Podman, id),
        Some(_) => return None,
        None => (Runtime::Docker, name),
    };
    (id.len() == 64 && id.bytes().all(|byte| byte.is_ascii_hexdigit())).then_some((runtime, id))
}

/// A pod's UID, from its cgroup under either of the kubelet's drivers.
pub(crate) fn pod_uid(dir: &Path) -> Option<String> {
    let name = cgroup::name(dir);
    let uid = match name.strip_suffix(".slice") {
        Some(slice) => slice.rsplit_once("-pod").filter(|(above, _)| above.contains("kubepods"))?.1,
        None => name.strip_prefix("pod").filter(|_| dir.iter().any(|up| up == "kubepods"))?,
    };
    Some(uid.replace('_', "-"))
}

/// The cgroup of each pod that has a process, by its UID. `root` is a cgroup's path, or the kubelet's
/// `--cgroup-root`, in which its systemd driver takes `/a/b` for `/a.slice/a-b.slice`.
pub fn pod_cgroups(proc_root: &Path, root: &str) -> BTreeMap<String, PathBuf> {
    // What is inside a pod may be of its own making.
    let enter = |dir: &Path| {
        pod_uid(dir).is_none() && !["system.slice", "user.slice"].contains(&cgroup::name(dir))
    };
    let parts = Vec::from_iter(root.split_terminator('/').skip(1).map(|it| it.replace('-', "_")));
    let slices = (1..=parts.len()).map(|end| format!("/{}.slice", parts[..end].join("-")));
    let tops =
        [root, &slices.collect::<String>()].map(|it| Procs::new(proc_root).cgroup_dir("", it));
    let dirs =
        tops.into_iter().flatten().find(|top| top.exists()).map(|top| cgroup::walk(&top, enter));
    let pods = dirs.into_iter().flatten().filter_map(|dir| Some((pod_uid(&dir)?, dir)));
    pods.filter(|(_, dir)| cgroup::is(dir, "populated")).collect()
}

/// Podman has no daemon to ask. A container's parent is `conmon`, with the name in its arguments.
pub(crate) fn podman_name(procs: &Procs, dir: &Path, id: &str) -> Option<String> {
    cgroup::processes(dir).into_iter().find_map(|pid| {
        let line = procs.file(procs.stat(pid)?.ppid, "cmdline")?;
        let after = |flag| line.split('\0').skip_while(move |word| *word != flag).nth(1);
        after("-n").filter(|_| after("-c") == Some(id)).map(str::to_owned)
    })
}

/// Names by id, from `docker ps`, which runs beside the daemon's loop and never holds it up.
#[derive(Debug, Default)]
pub(crate) struct DockerNames {
    names: BTreeMap<String, String>,
    asking: Option<Child>,
    /// When it was last asked, and about which container.
    asked: Option<(Instant, String)>,
}

impl DockerNames {
    /// `None` if the answer has not come within `patience`. A later call will have it.
    pub fn get(&mut self, id: &str, patience: Duration) -> Option<String> {
        self.collect(Duration::ZERO);
        let just_asked = self.asked.as_ref().is_some_and(|(at, about)| {
            at.elapsed() < ASK_EVERY && (about == id || self.names.is_empty())
        });
        if !self.names.contains_key(id) {
            if self.asking.is_none() && !(just_asked && patience.is_zero()) {
                let mut command = Command::new("docker");
                command.args(["ps", "--no-trunc", "--format", "{{.ID}} {{.Names}}"]);
                command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null());
                (self.asking, self.asked) =
                    (command.spawn().ok(), Some((Instant::now(), id.into())));
            }
            self.collect(patience);
        }
        self.names.get(id).cloned()
    }

    fn collect(&mut self, patience: Duration) {
        let overdue = self.asked.as_ref().is_some_and(|(at, _)| at.elapsed() > ASK_EVERY);
        let ended = |child: &Child| {
            Process::open(child.id() as i32).is_ok_and(|process| process.ends_within(patience))
        };
        let Some(mut child) = self.asking.take_if(|child| ended(child) || overdue) else { return };
        let (_, status, mut listing) = (child.kill(), child.wait(), String::new());
        if status.is_ok_and(|status| status.success())
            && child.stdout.is_some_and(|mut pipe| pipe.read_to_string(&mut listing).is_ok())
        {
            let pairs = listing.lines().filter_map(|line| line.split_once(' '));
            self.names = pairs.map(|(id, name)| (id.to_owned(), name.to_owned())).collect();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_containers_cgroup_is_told_from_its_monitors() {
        let id = "0a".repeat(32);
        for (path, runtime) in [
            (format!("system.slice/docker-{id}.scope"), Some(Runtime::Docker)),
            (format!("docker/{id}"), Some(Runtime::Docker)),
            (format!("machine.slice/libpod-{id}.scope"), Some(Runtime::Podman)),
            (format!("libpod_parent/libpod-{id}"), Some(Runtime::Podman)),
            (format!("web.service/libpod-payload-{id}"), Some(Runtime::Podman)),
            (format!("machine.slice/libpod-conmon-{id}.scope"), None),
            ("system.slice/docker.service".into(), None),
        ] {
            assert_eq!(identify(path.as_ref()), runtime.map(|runtime| (runtime, &*id)), "{path}");
        }
    }
}
