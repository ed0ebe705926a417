//! A real vhost worker: a kernel thread on Linux 6.1, and a thread of its owner on 6.12.

use crate::machine::*;
use crate::sandbox::*;

/// Owns a vhost-net device, and kicks a queue that has no backend as fast as it can. Each kick
/// wakes the worker. The requests are `VHOST_SET_OWNER` and `VHOST_SET_VRING_KICK`; 290 is `eventfd2`.
const OWNER: &str = r#"open my $vhost, "+<", "/dev/vhost-net" or die $!;
    ioctl $vhost, 0xaf01, 0 or die $!;
    my $fd = syscall 290, 0, 0;
    ioctl $vhost, 0x4008af20, my $request = pack "Ii", 1, $fd or die $!;
    open my $kick, ">&=", $fd or die $!;
    kill STOP => $$;
    for (1..10000) { syswrite $kick, pack "Q", 1; syscall 24 }
    open my $done, ">", "/run/kicked"; sleep 600;"#;

#[test]
fn a_vhost_worker_is_charged_to_its_owner_once() {
    let _machine = Machine::with("[protect]\naccounting = true\n");
    sh(
        "for module in tun tap vhost_iotlb vhost vhost_net; do busybox insmod /payload/$module.ko || :; done",
    );
    std::fs::write("/run/owner.pl", OWNER).unwrap();
    let other = service("other", IDLE);
    sh(&format!("consolidator register other --pid {other}"));
    // A kernel thread joins its owner's cgroup. So it is counted there already if a unit is read as a
    // whole, as it is under the freezer.
    for name in ["loose", "unit", "frozen"] {
        let owner = service(name, "rm -f /run/kicked; exec perl /run/owner.pl");
        until("the device", || state(owner) == Some('T'));
        let worker: u32 =
            sh(&format!("ps -eLo tid,comm | awk '$2 == \"vhost-{owner}\" {{ print $1 }}'"))
                .parse()
                .unwrap();
        // On one CPU each kick is served before the next, so the worker has a good part of the work.
        sh(&format!("taskset -p 1 {owner}; taskset -p 1 {worker}"));
        let what = match name {
            "loose" => format!("--pid {owner}"),
            "unit" => format!("--unit job-{name}"),
            _ => format!("--unit job-{name} --gate freezer"),
        };
        sh(&format!("consolidator register {name} {what}"));
        let charged = |key: &str| group(&status(), name)[key].as_f64().unwrap();
        let windows = |count| {
            (0..count).for_each(|_| {
                let window = std::time::Instant::now();
                until("a window to pass", || window.elapsed().as_secs() >= 1);
            })
        };
        windows(2);
        let before = [owner, worker].map(cpu_seconds);
        kill(owner, Signal::SIGCONT);
        until("the kicks", || std::path::Path::new("/run/kicked").exists());
        let [by_owner, by_worker] =
            [cpu_seconds(owner) - before[0], cpu_seconds(worker) - before[1]];
        assert!(by_worker > 0.15 * by_owner, "{by_owner} {by_worker}");
        let total = || (charged("own_cpu_s") + charged("offloaded_cpu_s")) / (by_owner + by_worker);
        until("the charge", || total() > 0.97);
        windows(2);
        assert!(total() < 1.05, "{} of {by_owner} + {by_worker}", total());
        let outside = name != "frozen" && sh("uname -r").starts_with("6.1.");
        assert_eq!(charged("offloaded_cpu_s") > 0.9 * by_worker, outside);
        assert_eq!(group(&status(), "other")["offloaded_cpu_s"], 0.0);
        sh(&format!("systemctl stop job-{name}"));
    }
}
