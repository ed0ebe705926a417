//! Real libvirt with its own cgroups, and the kernel thread that KVM keeps in a virtual machine's cgroup.

use std::time::Duration;

use crate::machine::*;
use crate::sandbox::*;

#[test]
fn a_libvirt_domain_is_capped_confined_and_paused_with_its_vcpus() {
    let _machine = Machine::taking_turns("[['vm'], ['b']]");
    let domain = "<domain type='qemu'><name>web</name><memory unit='MiB'>32</memory><vcpu>2</vcpu>
        <os><type arch='x86_64'>hvm</type></os>
        <devices><controller type='usb' model='none'/><memballoon model='none'/></devices></domain>";
    std::fs::write("/tmp/web.xml", domain).unwrap();
    sh("echo 'security_driver = \"none\"' >/etc/libvirt/qemu.conf; systemctl start libvirtd virtlogd
        virsh create /tmp/web.xml");
    let vm: u32 = sh("cat /run/libvirt/qemu/web.pid").parse().unwrap();
    let emulator = cgroup(vm).unwrap();
    assert!(emulator.ends_with("emulator"), "{emulator:?}");
    let home = emulator.parent().unwrap().display().to_string();
    let vcpu: u32 = sh(&format!("cat '{home}/vcpu1/cgroup.threads'")).parse().unwrap();

    sh("consolidator register vm --qemu web --cpu-cap 0.5");
    assert!(sh(&format!("cat '{home}/cpu.max'")).ends_with("000 100000"));
    service("b", TICKING);
    sh("consolidator register b --unit job-b");
    see_turns(vm, 2);
    sh("consolidator register b --unit job-b --cpus 1");
    until("the vCPU to leave the reserved core", || allowed(vcpu).to_string() == "0");
    sh("systemctl stop consolidator");
    assert!(sh(&format!("cat '{home}/cpu.max'")).starts_with("max"));
    assert_eq!((allowed(vcpu).len(), cgroup(vm)), (2, Some(emulator)));
    assert_eq!(sh("virsh domstate web"), "running");
    sh("virsh destroy web");
}

#[test]
fn a_unit_that_holds_a_kvm_thread_is_paused() {
    let _machine = Machine::taking_turns("[['vm'], ['b']]");
    sh(
        "for name in irqbypass kvm ccp kvm-amd; do [ ! -e /payload/$name.ko ] || busybox insmod /payload/$name.ko; done",
    );
    // The request is KVM_CREATE_VM.
    let owner = "open my $kvm, '+<', '/dev/kvm' or die $!; ioctl $kvm, 0xae01, 0 or die $!; select undef, undef, undef, 0.2 while 1";
    std::fs::write("/tmp/owner.pl", owner).unwrap();
    let vm = service("vm", "exec perl /tmp/owner.pl");
    let members =
        || sh("cat /sys/fs/cgroup/system.slice/job-vm.service/cgroup.procs").lines().count();
    until("KVM's thread", || members() == 2);
    service("b", TICKING);
    sh("consolidator register vm --unit job-vm; consolidator register b --unit job-b");
    see_turns(vm, 3);
    std::thread::sleep(Duration::from_secs(1));
    let status = status();
    assert!(group(&status, "vm")["exempt"].is_null(), "{status:#}");
    assert!(!sh("journalctl -u consolidator").contains("not pausable"));
}
