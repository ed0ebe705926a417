//! Real QEMUs: as groups, under libvirt, and in experiments. All are emulated.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Command;
use std::sync::OnceLock;

use serde_json::{Value, json};

use crate::experiments::saved;
use crate::sandbox::*;

/// With nothing to boot, it idles in its firmware.
const QEMU: &str = "exec qemu-system-x86_64 -accel tcg -m 64 -nodefaults -display none";

fn has(programs: &str) -> bool {
    let is_there = |program: &&str| {
        let look = format!("PATH=$PATH:/usr/sbin command -v {program}");
        Command::new("sh").args(["-c", &look]).output().unwrap().status.success()
    };
    let missing = programs.split(' ').find(|program| !is_there(program));
    missing.inspect(|program| skip(format!("{program} is not installed"))).is_none()
}

/// Sends commands on a connection of their own, and returns the last answer.
fn qmp(socket: &Path, commands: &[Value]) -> Value {
    let mut stream = find("QMP", || UnixStream::connect(socket).ok());
    let lines = BufReader::new(stream.try_clone().unwrap()).lines();
    let mut answers = lines
        .map(|line| serde_json::from_str::<Value>(&line.unwrap()).unwrap())
        .filter(|line| line["event"].is_null() && line["QMP"].is_null());
    let ask = |command: &Value| {
        writeln!(stream, "{command}").unwrap();
        let mut answer = answers.next().unwrap();
        assert!(answer["error"].is_null(), "{answer}");
        answer["return"].take()
    };
    [json!({"execute": "qmp_capabilities"})]
        .iter()
        .chain(commands)
        .map(ask)
        .fold(Value::Null, |_, last| last)
}

#[test]
#[ignore = "it boots guests; `tests/run --all` runs it"]
fn a_vm_is_paused_briefly_and_never_while_it_migrates() {
    if !has("qemu-system-x86_64") {
        return;
    }
    let _machine = share_machine();
    for (options, by) in
        [("-name debug-threads=on", "./vm.pid"), ("-name debug-threads=off", "qmp")]
    {
        let mut sandbox = Sandbox::new();
        sandbox.daemon("signal", "schedule = [['a'], ['b']]\ngrace = '0s'\ngamma = '1s'\n");
        let vm =
            sandbox.start(&format!("{QEMU} {options} -pidfile vm.pid -qmp unix:qmp,server,nowait"));
        let socket = sandbox.path("qmp");
        qmp(&socket, &[]);
        sandbox.ok(&format!("register a --qemu {by}"));
        sandbox.job("b", IDLE);
        see_turns(vm, 3);
        let status = sandbox.status();
        assert_eq!((pids(&status, "a"), &status["notes"]), (vec![vm], &json!([])));
        // Any other group would have been paused for a whole second.
        assert!(group(&status, "a")["longest_pause_s"].as_f64().unwrap() < 0.6, "{status:#}");

        let slowly =
            json!({"execute": "migrate-set-parameters", "arguments": {"max-bandwidth": 1000}});
        let migrate = json!({"execute": "migrate", "arguments": {"uri": "exec:cat >/dev/null"}});
        assert_eq!(qmp(&socket, &[json!({"execute": "query-status"})])["status"], "running");
        qmp(&socket, &[slowly, migrate]);
        let migrating =
            |status: &Value| group(status, "a")["exempt"] == "it is migrating, or may be";
        let before = sandbox.status_when("the migration to be seen", migrating);
        let passes =
            || qmp(&socket, &[json!({"execute": "query-migrate"})])["total-time"].as_u64().unwrap();
        let then = passes();
        until("two seconds of migration", || {
            assert!(!is_paused(vm));
            passes() > then + 2000
        });
        assert_eq!(group(&sandbox.status(), "a")["paused_s"], group(&before, "a")["paused_s"]);
        qmp(&socket, &[json!({"execute": "migrate_cancel"})]);
        see_turns(vm, 2);
    }
}

#[test]
#[ignore = "it boots guests; `tests/run --all` runs it"]
fn what_is_no_qemu_is_refused_and_a_hidden_migration_is_warned_of() {
    let mut sandbox = Sandbox::new();
    let other = sandbox.start(IDLE);
    sandbox.write("other.pid", format!("{other}\r\n"));
    sandbox.write("words.pid", "soon");
    sandbox.refuses("register a --qemu other.pid", "no running QEMU");
    sandbox.refuses("register a --qemu words.pid", "holds no PID");
    sandbox.refuses("register a --qemu ./none.pid", "No such file");
    sandbox.refuses("register a --qemu no-such-domain", "nothing is running in libvirt");
    if has("qemu-system-x86_64") {
        sandbox.start(&format!("{QEMU} -name debug-threads=off -pidfile vm.pid"));
        sandbox.pid_in("vm.pid");
        sandbox.ok("register a --qemu vm.pid");
        sandbox.status_when("a note", |status| {
            status["notes"].to_string().contains("would not be seen")
        });
    }
}

/// A libvirtd of the sandbox's own. As root it is the system's, in a mount namespace.
fn follows_libvirt(mut sandbox: Sandbox, enter: &str) {
    let rule = "[[rule]]\nname = 'vm'\nlibvirt = '*'\neach = true\n";
    let turns = "schedule = [['vm@one'], ['vm@two']]\ngrace = '0s'\n";
    sandbox.write("config.toml", format!("gate = 'auto'\n[scheduler]\n{turns}{rule}"));
    for name in ["one", "two"] {
        // libvirt empties QEMU's environment, by which the sandbox knows its own.
        let domain = format!(
            "<domain type='qemu' xmlns:qemu='http://libvirt.org/schemas/domain/qemu/1.0'>
             <name>{name}</name><memory unit='MiB'>64</memory><os><type arch='x86_64'>hvm</type></os>
             <qemu:commandline><qemu:env name='CONSOLIDATOR_RUNTIME_DIR' value='{}'/></qemu:commandline>
             </domain>",
            sandbox.path("runtime").display()
        );
        sandbox.write(name, domain);
    }
    sandbox.write("qemu.conf", "security_driver = 'none'\nstdio_handler = 'file'\ncgroup_controllers = []\nnamespaces = []\nuser = 'root'\ngroup = 'root'\n");
    let script = "export XDG_RUNTIME_DIR=$PWD XDG_CONFIG_HOME=$PWD XDG_CACHE_HOME=$PWD PATH=$PATH:/usr/sbin
        export LIBVIRT_AUTOSTART=0
        if [ $(id -u) = 0 ]; then
            for dir in /run /var/lib /var/cache /var/log /etc/libvirt /sys/fs/cgroup; do mount -t tmpfs none $dir || exit; done
            # libvirtd looks its default user up before it reads its config.
            for file in passwd group; do
                { cat /etc/$file; sed -n s/^root:/libvirt-qemu:/p /etc/$file; } >$file; mount --bind $file /etc/$file || exit
            done
            cp qemu.conf /etc/libvirt; export LIBVIRT_DEFAULT_URI=qemu:///system
        else
            mkdir libvirt; grep stdio qemu.conf >libvirt/qemu.conf; export LIBVIRT_DEFAULT_URI=qemu:///session
        fi
        libvirtd &
        until virsh version; do sleep 0.1; done
        virsh create one
        $C daemon --config config.toml &
        mkfifo orders; exec 3<>orders; echo $$ >ready
        while read -r order <&3; do virsh $order; echo $? >>done; done";
    sandbox.write("script", script);
    sandbox.start(&format!("exec {enter} sh script"));
    sandbox.pid_in("ready");
    let virsh = |order: &str| {
        let before = sandbox.read("done");
        sandbox.write("orders", format!("{order}\n"));
        until(order, || sandbox.read("done") != before);
        assert!(sandbox.read("done").ends_with("0\n"), "{order}: {}", sandbox.read("err"));
    };
    let groups = |names: &[&str]| {
        sandbox.status_when("the domains", |status| {
            status["groups"].as_array().is_some_and(|all| all.iter().map(|g| &g["name"]).eq(names))
        })
    };
    groups(&["vm@one"]);
    virsh("create two");
    let status = groups(&["vm@one", "vm@two"]);
    see_turns(pids(&status, "vm@two")[0], 2);
    assert_eq!(sandbox.status()["notes"], json!([]));
    // libvirt still has its monitor, and does not take the domain for paused.
    virsh("qemu-monitor-command two --hmp info status");
    assert!(sandbox.read("out").contains("VM status: running"));
    virsh("destroy one");
    groups(&["vm@two"]);
    virsh("create one");
    groups(&["vm@two", "vm@one"]);
}

#[test]
#[ignore = "it boots guests; `tests/run --all` runs it"]
fn a_libvirt_sessions_domains_are_picked_up_as_they_come_and_go() {
    let _machine = share_machine();
    if has("qemu-system-x86_64 libvirtd virsh") {
        follows_libvirt(Sandbox::ordinary(), "");
    }
}

#[test]
#[ignore = "it boots guests; `tests/run --all` runs it"]
fn the_systems_libvirt_domains_are_picked_up_as_they_come_and_go() {
    let _machine = share_machine();
    if !is_root() || !Command::new("unshare").args(["--mount", "true"]).status().unwrap().success()
    {
        skip("a system libvirtd of the test's own needs root and a mount namespace");
    } else if has("qemu-system-x86_64 libvirtd virsh") {
        follows_libvirt(Sandbox::new(), "unshare --mount");
    }
}

/// The minimal guest, built once and kept with the build.
fn guest() -> Option<&'static str> {
    const DIR: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/minimal-guest");
    static BUILT: OnceLock<()> = OnceLock::new();
    has("qemu-system-x86_64 apt-get mke2fs sfdisk").then(|| {
        BUILT.get_or_init(|| {
            if !Path::new(DIR).join("root.img").exists() {
                Sandbox::new().ok(&format!("experiment guest --minimal '{DIR}'"));
            }
        });
        DIR
    })
}

#[test]
#[ignore = "it boots guests; `tests/run --all` runs it"]
fn a_tiny_vm_experiment_runs_from_a_disk_and_from_an_initramfs() {
    let Some(guest) = guest().filter(|_| has("busybox cpio")) else { return };
    let (_machine, sandbox) = (own_machine(), Sandbox::new());
    let initramfs = "mkdir -p root/bin && cd root && cp $(command -v busybox) bin &&
        for tool in sh mount mkdir grep sed cat stty ip; do ln -s busybox bin/$tool; done &&
        find . | cpio --quiet -o -H newc >../initramfs";
    assert!(sandbox.shell(initramfs).status().unwrap().success());
    sandbox.write(
        "e.toml",
        format!(
            "repeats = 1\ncool_down = '0s'\nprepare = 'echo 7 >rate'
            [[strategy]]\nname = 'consolidator'\nappend = 'pti=off'
            [[workload]]\nname = 'disk'\nvm = {{ memory = '128MiB' }}\nthroughput = {{ regex = '^rate (.*)' }}
            command = 'echo rate $(cat $FILES/rate); echo \"<3>BUG: soft lockup\" >/dev/kmsg; sleep 1'
            [[workload]]\nname = 'initramfs'\ncommand = 'grep -c ^processor /proc/cpuinfo'
            throughput = {{ regex = '^(\\d)$' }}
            vm = {{ kernel = '{guest}/vmlinuz', initramfs = 'initramfs', cpus = 1, bus = 'nvme', memory = '128MiB' }}"
        ),
    );
    let digest = sandbox.json(&format!("experiment run e.toml --guest '{guest}'"));
    let row = &digest["mixes"][0]["rows"][0];
    let rate = |at: usize| row["workloads"][at]["throughput"]["mean"].as_f64().unwrap().round();
    assert_eq!((rate(0), rate(1), &row["stalls"]), (7.0, 1.0, &json!(1)));
    let together = &saved(&sandbox)[0];
    assert_eq!(together["seen"]["status"]["groups"].as_array().unwrap().len(), 2);
    let said = |at: usize| together["jobs"][at]["mitigations"]["meltdown"].as_str().unwrap();
    assert!(!said(0).contains("PTI") && !said(1).contains("PTI"));
    let hypervisor = digest["machine"]["hypervisor"].as_str().unwrap();
    assert!(hypervisor.contains("with KVM") || hypervisor.contains("no guest booted under KVM"));
    assert!(sandbox.read("e-results/report.html").contains(hypervisor));
    assert_eq!(sandbox.processes(), [0; 0]);
}

#[test]
#[ignore = "it boots guests; `tests/run --all` runs it"]
fn no_fault_leaves_a_qemu_behind_or_loses_a_result() {
    let Some(guest) = guest() else { return };
    let (_machine, mut sandbox) = (own_machine(), Sandbox::new());
    let small = "vm = { cpus = 1, memory = '128MiB' }";
    let cases = [
        ("true", "", None),
        ("true", "vm = { kernel = 'junk', initramfs = 'junk' }", Some("failed to boot")),
        ("true", "vm = { disk = 'junk', boot_timeout = '1s' }", Some("did not boot in time")),
        ("no-such-program", small, Some("lacks a program")),
        ("sleep 600", small, Some("within the timeout")),
        ("while :; do echo busy; sleep 0.1; done", small, None),
    ];
    let mut file =
        "repeats = 1\ncool_down = '0s'\ntimeout = '3s'\naccelerator = 'tcg'\n".to_owned();
    for (at, (command, vm, _)) in cases.iter().enumerate() {
        file += &format!("[[workload]]\nname = '{at}'\ncommand = '{command}'\n{vm}\n");
        // Each mix under the daemon also runs under plain Linux, so only the interrupted one is.
        let strategy = if at + 1 < cases.len() { "linux" } else { "consolidator" };
        file +=
            &format!("[[mix]]\nname = '{at}'\nworkloads = ['{at}']\nstrategies = ['{strategy}']\n");
    }
    sandbox.write("e.toml", file);
    sandbox.write("junk", [0; 4096]);
    let runner = sandbox.start(&format!("exec $C experiment run e.toml --guest '{guest}'"));
    until("the last guest", || {
        sandbox.read("e-results/logs/m06-t0001-r0001-job1.log").contains("busy")
    });
    let qemus =
        || sandbox.processes().into_iter().filter(|&pid| host::is_vm("/proc".as_ref(), pid as i32));
    assert_eq!(qemus().count(), 1);
    kill(runner, Signal::SIGINT);
    sandbox.wait(runner);
    assert_eq!(sandbox.processes(), [0; 0]);
    assert!(sandbox.read("err").contains("1 of 7 trials are saved"), "{}", sandbox.read("err"));
    let mut outcomes = saved(&sandbox);
    outcomes.retain(|outcome| outcome["trial"]["strategy"] != "plain Linux");
    assert_eq!(outcomes.len(), 5);
    for (outcome, (.., cause)) in outcomes.iter().zip(cases) {
        let failure = outcome["failure"].as_str();
        assert!(
            cause.map_or(failure.is_none(), |cause| failure.unwrap().contains(cause)),
            "{failure:?}"
        );
    }
}
