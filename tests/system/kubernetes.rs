//! The agent, against a real API server and etcd on loopback. There is no kubelet: the test puts
//! real processes in cgroups of the shapes that one would make.

use std::net::TcpListener;
use std::path::PathBuf;

use serde_json::{Value, json};

use crate::sandbox::*;

const API_SERVER: &str = "exec kube-apiserver --etcd-servers $ETCD --bind-address 127.0.0.1 --secure-port $PORT \
    --advertise-address 127.0.0.1 --endpoint-reconciler-type none --cert-dir certs --token-auth-file tokens \
    --authorization-mode RBAC --service-account-issuer test --service-account-key-file key \
    --service-account-signing-key-file key --service-cluster-ip-range 10.0.0.0/24 --allow-privileged \
    --disable-admission-plugins ServiceAccount >>api.log 2>&1";

const AGENT: &str = "KUBECONFIG=agent exec $C kubernetes --node here --cpu-manager-state cpus";

struct Node {
    sandbox: Sandbox,
    /// Begins each script.
    variables: String,
    cgroup: PathBuf,
}

impl Node {
    fn start() -> Option<Self> {
        let sandbox = Sandbox::new();
        let needs = "for program in etcd kube-apiserver kubectl openssl; do command -v $program || exit; done";
        if !sandbox.shell(needs).output().unwrap().status.success() || !gates().contains(&"freezer")
        {
            skip("it needs cgroups, etcd, kube-apiserver, kubectl and openssl");
            return None;
        }
        let [port, etcd, peer] = [0; 3]
            .map(|_| TcpListener::bind("127.0.0.1:0").unwrap())
            .map(|l| l.local_addr().unwrap().port());
        let variables = format!(
            "PORT={port} ETCD=http://127.0.0.1:{etcd} PEER=http://127.0.0.1:{peer}; export KUBECONFIG=admin; unset HTTPS_PROXY https_proxy;"
        );
        let cgroup = cgroup(std::process::id())
            .unwrap()
            .join(format!("test-node-{}-{port}", std::process::id()));
        let mut node = Self { sandbox, variables, cgroup };
        node.sh("openssl genrsa -out key 2048; echo \"$(openssl rand -hex 16),admin,0,system:masters\" >tokens");
        node.spawn("exec etcd --data-dir etcd --listen-client-urls $ETCD --advertise-client-urls $ETCD --listen-peer-urls $PEER >etcd.log 2>&1");
        node.log_in("admin", "$(cut -d, -f1 tokens)");
        Some(node)
    }

    fn spawn(&mut self, script: &str) -> u32 {
        self.sandbox.start(&format!("{} {script}", self.variables))
    }

    fn try_sh(&self, script: &str) -> std::process::Output {
        self.sandbox.shell(&format!("set -e; {} {script}", self.variables)).output().unwrap()
    }

    #[track_caller]
    fn sh(&self, script: &str) -> String {
        let output = self.try_sh(script);
        assert!(output.status.success(), "{script}: {}", stderr(&output));
        stdout(&output).trim().into()
    }

    fn log_in(&self, file: &str, token: &str) {
        self.sh(&format!(
            "token={token}; export KUBECONFIG={file}; kubectl config set-credentials test --token $token
             kubectl config set-cluster test --server https://127.0.0.1:$PORT --insecure-skip-tls-verify
             kubectl config set-context test --cluster test --user test; kubectl config use-context test"
        ));
    }

    fn start_api_server(&mut self) -> u32 {
        let pid = self.spawn(API_SERVER);
        until("the API server", || {
            assert!(is_alive(pid), "{}", self.sandbox.read("api.log"));
            self.try_sh("kubectl get --raw /readyz && kubectl get namespace default")
                .status
                .success()
        });
        pid
    }

    /// Makes a pod and runs a process for it. In `cgroup`, UID and U_I_D stand for the pod's.
    fn pod(&mut self, name: &str, on: &str, annotations: Value, cgroup: &str) -> u32 {
        let container = json!({"name": "c", "image": "none", "resources": {"requests": {"cpu": "0.5"}},
                               "livenessProbe": {"tcpSocket": {"port": 1}}});
        let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, "annotations": annotations},
                         "spec": {"nodeName": on, "containers": [container]}});
        self.sandbox.write("pod.json", pod.to_string());
        let uid = self.sh("kubectl create -f pod.json -o jsonpath={.metadata.uid}");
        let dir =
            self.cgroup.join(cgroup.replace("UID", &uid).replace("U_I_D", &uid.replace('-', "_")));
        let pid = self.sandbox.start(IDLE);
        std::fs::create_dir_all(&dir)
            .and_then(|()| std::fs::write(dir.join("cgroup.procs"), pid.to_string()))
            .unwrap();
        pid
    }

    #[track_caller]
    fn has_groups(&self, pods: &[&str]) -> Value {
        self.sandbox.status_when("the pods' groups", |status| {
            let named = |pod: &&str| !group(status, &format!("k8s:default:{pod}")).is_null();
            status["groups"].as_array().is_some_and(|all| all.len() == pods.len())
                && pods.iter().all(named)
        })
    }

    #[track_caller]
    fn is_told(&self, pod: &str, cause: &str) {
        until(cause, || {
            self.sh(&format!("kubectl get events --field-selector involvedObject.name={pod}"))
                .contains(cause)
        });
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.sandbox.end_processes();
        self.sandbox.cli("restore");
        self.try_sh(&format!("find {} -depth -type d -delete", self.cgroup.display()));
    }
}

#[test]
fn pods_become_groups_by_annotation_through_an_outage_and_a_crash() {
    let _machine = own_machine();
    let Some(mut node) = Node::start() else { return };
    let api_server = node.start_api_server();
    node.sh(concat!(
        "kubectl apply --validate=strict --warnings-as-errors -f ",
        env!("CARGO_MANIFEST_DIR"),
        "/../../packaging/kubernetes/consolidator.yaml"
    ));
    node.log_in("agent", "$(kubectl create token -n consolidator consolidator)");
    for denied in ["get secrets", "delete pod x", "get nodes"] {
        assert!(
            stderr(&node.try_sh(&format!("KUBECONFIG=agent kubectl {denied}")))
                .contains("forbidden")
        );
    }
    let settings = "schedule = [['k8s:default:a'], ['k8s:default:b']]\ngamma = '1500ms'\n";
    let daemon = node.sandbox.daemon("auto", settings);
    let agent = node.spawn(AGENT);

    let systemd = "kubepods.slice/kubepods-burstable.slice/kubepods-burstable-podU_I_D.slice/cri-containerd-1.scope";
    let (batch, all) = (json!({"consolidator/class": "batch"}), allowed(std::process::id()));
    let plain = node.pod("plain", "here", json!({}), systemd);
    node.pod("away", "there", batch.clone(), systemd);
    node.pod("bad", "here", json!({"consolidator/weight": "heavy"}), systemd);
    let a = node.pod("a", "here", json!({"consolidator/weight": "3"}), systemd);
    let b = node.pod("b", "here", batch.clone(), "kubepods/podUID/1");
    let status = node.has_groups(&["a", "b"]);
    assert_eq!(
        (pids(&status, "k8s:default:b"), &group(&status, "k8s:default:a")["weight"]),
        (vec![b], &json!(3.0))
    );
    node.is_told("bad", "annotation consolidator/weight: it must be a number");
    let longest =
        |status: &Value| group(status, "k8s:default:a")["longest_pause_s"].as_f64().unwrap();
    let turns = |status: &Value| group(status, "k8s:default:a")["paused_s"].as_f64() > Some(2.0);
    let longest = longest(&node.sandbox.status_when("some turns", turns));
    assert!((0.1..1.0).contains(&longest), "a probe times out in 1 s, and a pause took {longest}");
    assert_eq!(node.sh("kubectl get events -o jsonpath={..involvedObject.name}"), "bad");

    let mirror = json!({"consolidator/class": "batch", "kubernetes.io/config.mirror": "0f0f"});
    node.pod("static", "here", mirror, "kubepods/pod0f0f/1");
    node.is_told("static", "a static pod cannot opt in");
    if !std::path::Path::new(shim::DEVICE).exists() {
        node.pod("vain", "here", json!({"consolidator/secure": "full"}), systemd);
        node.is_told("vain", "needs the shim");
    }

    node.sh("kubectl annotate pod a consolidator/cpu-policy=strict");
    until("a core of its own", || allowed(a).shared(&allowed(b)) == 0);
    node.sh("kubectl annotate pod a consolidator/slo=1ms consolidator/slo-source=/etc/hostname");
    node.is_told("a", "give a port of the pod");
    assert_eq!((allowed(a).shared(&allowed(b)), allowed(plain)), (0, all.clone()));
    node.sh("kubectl annotate pod a consolidator/slo- consolidator/slo-source- consolidator/cpu-policy-");
    until("the core to be returned", || [a, b].map(allowed) == [all.clone(), all.clone()]);
    node.sandbox.write("cpus", r#"{"policyName":"static","defaultCpuSet":"0-1","checksum":1}"#);
    node.sh("kubectl annotate pod a consolidator/cpu-policy=strict");
    node.is_told("a", "static CPU manager");
    assert_eq!(allowed(b), all);

    // The agent sleeps through a change and a restart, after which its watch has expired.
    kill(agent, Signal::SIGSTOP);
    kill(api_server, Signal::SIGKILL);
    node.sandbox.wait(api_server);
    let api_server = node.start_api_server();
    node.sh("kubectl annotate --overwrite pod bad consolidator/weight=2");
    kill(api_server, Signal::SIGKILL);
    node.sandbox.wait(api_server);
    kill(agent, Signal::SIGCONT);
    until("the outage to be noticed", || node.sandbox.read("err").contains("trying again"));
    let id = group(&node.has_groups(&["a", "b"]), "k8s:default:b")["id"].clone();
    node.start_api_server();
    assert_eq!(group(&node.has_groups(&["a", "b", "bad"]), "k8s:default:b")["id"], id);
    assert!(
        node.sandbox.read("err").contains("too old resource version"),
        "{}",
        node.sandbox.read("err")
    );

    // As when the daemon's container is killed.
    let frozen = |pid| cgroup(pid).unwrap().parent().unwrap().join("cgroup.freeze");
    let any_frozen =
        || [a, b].iter().any(|pid| std::fs::read_to_string(frozen(*pid)).unwrap() == "1\n");
    let kill_in_a_pause = |sandbox: &mut Sandbox, daemon| {
        let guardian = sandbox.status()["guardian_pid"].as_u64().unwrap() as u32;
        kill(guardian, Signal::SIGSTOP);
        stop_in_a_pause(daemon, any_frozen);
        [guardian, daemon].into_iter().for_each(|pid| kill(pid, Signal::SIGKILL));
        sandbox.wait(daemon);
    };
    kill_in_a_pause(&mut node.sandbox, daemon);
    until("the agent to resume the pods", || !any_frozen());

    // An agent that never knew the dead daemon does the same.
    kill(agent, Signal::SIGTERM);
    node.sandbox.wait(agent);
    let daemon = node.sandbox.daemon_again();
    kill_in_a_pause(&mut node.sandbox, daemon);
    node.spawn(&format!("{AGENT} --trust other"));
    until("the new agent to resume the pods", || !any_frozen());
    node.sandbox.daemon_again();
    node.is_told("a", "this namespace may ask only for the batch class");
    node.sh("kubectl delete pod b --force --grace-period 0; kubectl annotate pod bad consolidator/weight-");
    node.has_groups(&["a"]);
}

#[test]
fn the_pods_of_a_job_that_spans_nodes_get_its_turn_while_the_cluster_is_known() {
    let _machine = share_machine();
    let Some(mut node) = Node::start() else { return };
    let api_server = node.start_api_server();
    node.sandbox.write("config.toml", "gate = 'auto'\ntrust_clock = true\n");
    node.sandbox.daemon_again();
    node.spawn(&AGENT.replace("=agent", "=admin"));
    let indexed =
        json!({"consolidator/class": "batch", "batch.kubernetes.io/job-completion-index": "0"});
    for place in ["here", "there"] {
        node.pod(
            &format!("a-{place}"),
            place,
            json!({"consolidator/gang": "a"}),
            "kubepods/podUID/1",
        );
        node.pod(&format!("b-{place}"), place, indexed.clone(), "kubepods/podUID/1");
    }
    node.pod("c", "here", json!({"consolidator/gang": "c"}), "kubepods/podUID/1");
    node.sh(r#"kubectl label pod b-here b-there batch.kubernetes.io/job-name=b
        kubectl patch pod a-here a-there b-here b-there c --subresource status -p '{"status": {"phase": "Running"}}'"#);
    let turns = |status: &Value| {
        json!(
            ["a-here", "b-here", "c"]
                .map(|pod| &group(status, &format!("k8s:default:{pod}"))["turn"])
        )
    };
    node.sandbox.status_when("the turns", |status| turns(status) == json!(["1/3", "2/3", null]));
    // The connection stays open, and says nothing.
    kill(api_server, Signal::SIGSTOP);
    let status = node
        .sandbox
        .status_when("them to lapse", |status| turns(status) == json!([null, null, null]));
    assert!(status["notes"].to_string().contains("the cluster's pods are not known"), "{status:#}");
    assert!(
        group(&status, "k8s:default:a-here")["exempt"].to_string().contains("spans several nodes")
    );
}
