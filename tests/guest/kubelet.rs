//! The shipped image and manifests, under a real kubelet and containerd. The control plane is on the host.

use std::fs;
use std::sync::Once;
use std::time::Duration;

use serde_json::{Value, json};

use crate::machine::*;
use crate::sandbox::*;

const IMAGE: &str = "consolidator:0.1.0";
const BOX: &str = "localhost/box:1";
/// Each slot outlasts the pause limit, so a pod's own limit is all that ends its pauses early.
const SETTINGS: &str = "scheduler = { schedule = [['k8s:default:a'], ['k8s:default:b']], grace = '0s', gamma = '60s', max_pause = '20s' }";

/// Pods are on one bridge with the network card, so they reach the API server with no proxy.
const NODE: &str = r#"
    for name in virtio_ring virtio virtio_pci_legacy_dev virtio_pci_modern_dev virtio_pci failover net_failover \
        virtio_net llc stp bridge veth overlay; do
        [ ! -e /payload/$name.ko ] || busybox insmod /payload/$name.ko
    done
    udevadm settle; card=$(ls /sys/class/net | grep -v '^lo$')
    ip link add hub up address 52:54:00:00:00:01 type bridge; ip link set $card master hub up
    ip address add 10.0.2.15/24 dev hub; ip route add default via 10.0.2.2
    rm -f /etc/cni/net.d/*podman*; mkdir -p /etc/cni/net.d /tmp/pods
    echo '{"cniVersion": "0.4.0", "name": "pods", "type": "bridge", "bridge": "hub", "ipam": {"type": "host-local",
        "subnet": "10.0.2.0/24", "rangeStart": "10.0.2.128"}}' >/etc/cni/net.d/pods.conf
    cat >/etc/containerd/config.toml <<END
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/box:1"
cni.bin_dir = "/usr/lib/cni"
containerd.runtimes.runc = { runtime_type = "io.containerd.runc.v2", options.SystemdCgroup = true }
END
    systemctl start containerd
    for image in box consolidator; do ctr --namespace k8s.io images import /payload/$image.tar; done"#;

/// Starting a container takes many seconds under emulation.
#[track_caller]
fn in_time<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    note(&format!("waiting for {what}"));
    within(Duration::from_secs(240), what, || {
        look().or_else(|| {
            std::thread::sleep(Duration::from_secs(2));
            None
        })
    })
}

#[track_caller]
fn kubectl(arguments: &str) -> String {
    sh(&format!("/payload/kubectl --kubeconfig /payload/kubeconfig {arguments}"))
}

#[track_caller]
fn shows(arguments: &str, text: &str) {
    in_time(text, || kubectl(arguments).contains(text).then_some(()));
}

fn start_kubelet(policy: &str) {
    let config = json!({"apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration",
        "cgroupDriver": "systemd", "cpuManagerPolicy": policy, "reservedSystemCPUs": "0", "address": "127.0.0.1",
        "makeIPTablesUtilChains": false, "resolvConf": "", "volumeStatsAggPeriod": "10s",
        "evictionHard": {"memory.available": "10Mi"}, "imageGCHighThresholdPercent": 100});
    fs::write("/tmp/kubelet.json", config.to_string()).unwrap();
    sh("systemd-run --quiet --collect --unit kubelet /payload/kubelet --config /tmp/kubelet.json \
        --kubeconfig /payload/kubeconfig --hostname-override node --node-ip 10.0.2.15");
}

struct Node;

impl Node {
    /// The first test sets it up, and applies the shipped manifest with only its config changed.
    fn with_agent() -> Self {
        static READY: Once = Once::new();
        assert!(in_guest(), "these tests change the machine; start them with tests/guest/run");
        let node = Self;
        READY.call_once(|| {
            sh(NODE);
            start_kubelet("none");
            let shipped = fs::read_to_string("/payload/consolidator.yaml").unwrap();
            fs::write("/tmp/agent.yaml", shipped.replace("version = 1", SETTINGS)).unwrap();
            kubectl("apply -f /tmp/agent.yaml");
            in_time("the daemon", || status()["daemon_pid"].as_u64());
        });
        node
    }

    /// Runs a script in a pod that has opted in, and returns its process. `more` is added to its container.
    fn pod(&self, name: &str, script: &str, more: Value) -> u32 {
        let mounts = json!([{"name": "out", "mountPath": "/out"}, {"name": "scratch", "mountPath": "/scratch"}]);
        let mut container = json!({"name": "c", "image": BOX, "volumeMounts": mounts, "command": ["/busybox", "sh", "-c",
            format!("trap 'echo clean >/out/{name}; exit' TERM; {script}; while :; do :; done")],
            "resources": {"requests": {"cpu": "10m"}, "limits": {"cpu": "300m", "memory": "64Mi"}}});
        container.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        let volumes = json!([{"name": "out", "hostPath": {"path": "/tmp/pods"}},
            {"name": "scratch", "emptyDir": {"sizeLimit": "1Mi"}}]);
        let pod = json!({"apiVersion": "v1", "kind": "Pod", "spec": {"containers": [container], "volumes": volumes},
            "metadata": {"name": name, "annotations": {"consolidator/class": "batch"}}});
        fs::write("/tmp/pod.json", pod.to_string()).unwrap();
        kubectl("create -f /tmp/pod.json");
        in_time(&format!("pod {name} to be a group"), || {
            let line =
                |pid: &u32| fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap_or_default();
            members(name).into_iter().filter(|pid| line(pid).contains("trap")).min()
        })
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        let kubectl = "/payload/kubectl --kubeconfig /payload/kubeconfig";
        if std::thread::panicking() {
            let logs = format!(
                "set +e; journalctl -n 15 -o cat -u kubelet -u containerd | cut -c -400
                tail -n 20 /var/log/pods/*/*/*.log; {kubectl} get -A pods,events"
            );
            println!("{}\n{}", status(), stdout(&try_sh(&logs)));
        }
        try_sh(&format!(
            "{kubectl} delete pods --all --grace-period 1 --timeout 2m; rm -f /tmp/pods/*"
        ));
    }
}

fn members(pod: &str) -> Vec<u32> {
    pids(&status(), &format!("k8s:default:{pod}"))
}

#[track_caller]
fn see_pauses(pid: u32, count: u32) {
    for _ in 0..count {
        until("a turn", || !is_held(pid));
        until("a pause", || is_held(pid));
    }
}

#[track_caller]
fn see_it_leave(pod: &str) {
    in_time("the group to leave", || {
        group(&status(), &format!("k8s:default:{pod}")).is_null().then_some(())
    });
}

#[test]
fn a_pod_passes_its_probes_and_ends_cleanly_when_it_is_deleted_or_evicted_in_a_pause() {
    let node = Node::with_agent();
    let probe = |kind: &str, how: Value| json!({kind: how, "timeoutSeconds": 16, "periodSeconds": 3, "initialDelaySeconds": 5, "failureThreshold": 1});
    let probes = json!({"livenessProbe": probe("httpGet", json!({"port": 80, "path": "/ok"})),
        "readinessProbe": probe("exec", json!({"command": ["/busybox", "true"]}))});
    let a = node.pod("a", "echo >/scratch/ok; /busybox httpd -h /scratch", probes);
    let b = node.pod("b", ":", json!({}));
    see_pauses(a, 5);
    assert!(gate_cgroups(a).is_empty() && state(a) != Some('T'));
    let longest = group(&status(), "k8s:default:a")["longest_pause_s"].as_f64().unwrap();
    assert!((1.0..8.0).contains(&longest), "{longest}");
    let health = "get pod a -o jsonpath={..restartCount},{..containerStatuses[0].ready}";
    assert_eq!(
        [kubectl(health), kubectl("get events -o name --field-selector reason=Unhealthy")],
        ["0,true", ""]
    );

    // The pod that is paused for longest is given less time to end in than one of its pauses.
    kubectl("delete pod a");
    node.pod("a", ":", json!({}));
    see_pauses(b, 1);
    kubectl("delete pod b --grace-period 8");
    assert_eq!(sh("cat /tmp/pods/b; rm /tmp/pods/b"), "clean");
    see_it_leave("b");

    let b = node.pod("b", ":", json!({}));
    let eviction =
        json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": "b"}});
    fs::write("/tmp/eviction.json", eviction.to_string()).unwrap();
    see_pauses(b, 1);
    kubectl("create --raw /api/v1/namespaces/default/pods/b/eviction -f /tmp/eviction.json");
    see_it_leave("b");
    assert_eq!(sh("cat /tmp/pods/b"), "clean");

    // The kubelet itself evicts a pod that overfills its volume.
    kubectl("delete pod b --ignore-not-found");
    let b = node.pod("b", ":", json!({}));
    see_pauses(b, 1);
    fs::write(format!("/proc/{b}/root/scratch/large"), vec![1; 2 << 20]).unwrap();
    shows("get events --field-selector involvedObject.name=b", "Evicted");
    see_it_leave("b");
    assert!(!is_alive(b));
}

#[test]
fn fit_and_auto_work_in_a_pod_with_no_privilege() {
    let _node = Node::with_agent();
    // The entry points of these images would not start their arguments.
    let shipped =
        fs::read_to_string("/payload/fitted-pod.yaml").unwrap().replace("args:", "command:");
    // The image of BusyBox has no C library, so only a static program can run there.
    let jobs = "C=/opt/consolidator/consolidator; $C workload 3 1000000000 & $C workload 3 1000000000 & wait";
    let auto = shipped
        .replace("fitted}", "auto}")
        .replace("python:3", BOX)
        .replace("fit, --,", "exec, job, --gate, signal, --,")
        .replace("python, train.py]", &format!("/busybox, sh, -c, '{jobs}']"))
        .replace("{cpu: 2}", "{}");
    // This one's program and OpenBLAS are the node's.
    let lent = |name: &str, path: &str| {
        (
            format!("  volumes:\n    - {{name: {name}, hostPath: {{path: {path}}}}}\n"),
            format!("        - {{name: {name}, mountPath: {path}, readOnly: true}}\n"),
        )
    };
    let mut fit = shipped
        .replace("python:3", IMAGE)
        .replace("{cpu: 2}", "{cpu: 1}")
        .replace("python, train.py]", "sh, -c, 'cd /tmp; SLOW=1 exec /payload/blas until end']");
    for (name, path) in [("lib", "/usr/lib"), ("etc", "/etc/alternatives"), ("payload", "/payload")]
    {
        let (volume, mount) = lent(name, path);
        fit = fit.replace("  volumes:\n", &volume) + &mount;
    }
    fs::write("/tmp/fit.yaml", fit).unwrap();
    fs::write("/tmp/auto.yaml", auto).unwrap();
    let found = |pattern: &str| {
        stdout(&try_sh(&format!("pgrep -xf '{pattern}'"))).lines().next()?.parse::<u32>().ok()
    };

    kubectl("apply -f /tmp/fit.yaml");
    let job = in_time("the fitted job", || found("/payload/blas until end"));
    let width = || fs::read_link(format!("/proc/{job}/root/tmp/width.1")).ok();
    assert_eq!(allowed(job).len(), 3);
    in_time("a width within its quota", || width().filter(|width| width.as_os_str() == "1"));
    kubectl("delete pod fitted --grace-period 1");

    kubectl("apply -f /tmp/auto.yaml");
    see_turns(in_time("the pod's gangs", || found(".*consolidator workload 3 1000000000")), 2);
}

#[test]
fn groups_outlive_the_kubelet_and_the_agent_and_leave_cores_to_the_static_cpu_manager() {
    let node = Node::with_agent();
    let [a, b] = ["a", "b"].map(|name| node.pod(name, ":", json!({})));
    let id = || group(&status(), "k8s:default:b")["id"].clone();
    let before = id();
    see_pauses(b, 1);
    sh("systemctl stop kubelet; rm /var/lib/kubelet/cpu_manager_state");
    start_kubelet("static");
    kubectl("delete pod a");
    assert!(!is_alive(a) && is_alive(b) && id() == before);

    let whole = json!({"resources": {"limits": {"cpu": 1, "memory": "64Mi"}}});
    let a = node.pod("a", ":", whole);
    in_time("the kubelet to part their cores", || {
        (allowed(a).shared(&allowed(b)) == 0).then_some(())
    });
    let cores = [a, b].map(allowed);
    kubectl("annotate pod a consolidator/cpu-policy=strict");
    kubectl("annotate pod b consolidator/slo=5ms consolidator/slo-source=tcp://:80");
    shows("get events --field-selector reason=Refused,involvedObject.name=b", "static CPU manager");
    assert_eq!(
        kubectl("get events -o name --field-selector reason=Refused,involvedObject.name=a"),
        ""
    );
    assert_eq!((cores[0].len(), [a, b].map(allowed)), (1, cores));
    kubectl("annotate pod b consolidator/slo- consolidator/slo-source-");

    // The DaemonSet's own pod is replaced in a pause.
    let daemon = status()["daemon_pid"].as_u64();
    see_pauses(b, 1);
    kubectl("delete pods --namespace consolidator --all");
    in_time("a new daemon", || status()["daemon_pid"].as_u64().filter(|pid| Some(*pid) != daemon));
    in_time("its groups", || members("b").contains(&b).then_some(()));
    see_pauses(b, 1);
}
