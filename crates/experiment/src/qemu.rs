//! Turns a workload's `vm` into QEMU's command line, and builds the default guest.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;

use anyhow::Context;
use api::base::bad;

use crate::file::{Accelerator, Bus, Vm};

pub const QEMU: &str = "qemu-system-x86_64";
/// Where a guest finds what `prepare` made.
pub const FILES: &str = "/files";
/// The identifier of the default guest's partition table. Its root is found by this, since recent
/// kernels, such as 6.12, number NVMe disks in no fixed order.
const TABLE: &str = "c0501da7";

pub fn default_guest_dir() -> PathBuf {
    let variable = |name| std::env::var_os(name).filter(|v| !v.is_empty()).map(PathBuf::from);
    let cache = variable("XDG_CACHE_HOME").or_else(|| Some(variable("HOME")?.join(".cache")));
    cache.unwrap_or_default().join("consolidator/guest")
}

/// `PATH`, and where Debian keeps nginx and mke2fs, which need no root.
pub fn search_path() -> OsString {
    let mut path = std::env::var_os("PATH").unwrap_or_default();
    path.push(":/usr/sbin:/sbin");
    path
}

pub fn build_guest(dir: &Path, minimal: bool, packages: &[String]) -> anyhow::Result<()> {
    let mut script = Command::new("/bin/sh");
    script.args(["-c", include_str!("guest.sh"), "guest"]).arg(std::path::absolute(dir)?);
    script.arg(if minimal { "minimal" } else { "full" }).args(packages).env("PATH", search_path());
    let built = script.env("TABLE", TABLE).stdout(std::io::stderr()).status()?.success();
    anyhow::ensure!(
        built,
        "the guest was not built; that takes Debian, with apt's lists, e2fsprogs and fdisk"
    );
    Ok(())
}

/// A disk with a copy of `dir` on it.
pub fn make_disk(dir: &Path, bytes: u64, image: &Path) -> anyhow::Result<()> {
    let mut mke2fs = Command::new("mke2fs");
    mke2fs.env("PATH", search_path()).args(["-q", "-F", "-t", "ext4", "-O", "^has_journal", "-d"]);
    mke2fs.args([dir, image]).arg(format!("{}M", (bytes >> 20) * 3 / 2 + 32)).stdout(Stdio::null());
    let made = mke2fs.status().context("cannot run mke2fs; install e2fsprogs")?.success();
    anyhow::ensure!(made, "cannot put {} on a disk for the guests", dir.display());
    Ok(())
}

pub fn version() -> Option<String> {
    static VERSION: LazyLock<Option<String>> = LazyLock::new(|| {
        let output = Command::new(QEMU).arg("--version").output().ok()?;
        Some(String::from_utf8_lossy(&output.stdout).split_whitespace().nth(3)?.to_owned())
    });
    VERSION.clone()
}

/// Fills in the default guest, makes paths absolute, and checks that the files are there.
pub fn locate(vm: &Vm, here: &Path, guest: &Path) -> anyhow::Result<Vm> {
    let (mut vm, mut base, mut remedy) = (vm.clone(), here, "");
    if vm.is_default_guest() {
        (vm.kernel, vm.disk, vm.bus) = (Some("vmlinuz".into()), Some("root.img".into()), Bus::Nvme);
        vm.append = format!("root=PARTUUID={TABLE}-01 {}", vm.append);
        (base, remedy) = (guest, "; build the default guest with `consolidator experiment guest`");
    }
    for path in [&mut vm.kernel, &mut vm.initramfs, &mut vm.disk].into_iter().flatten() {
        *path = std::path::absolute(base.join(&path))?;
        std::fs::File::open(&path)
            .map_err(|error| bad(format!("cannot read {}: {error}{remedy}", path.display())))?;
    }
    Ok(vm)
}

/// The guest's first disk, as its kernel's options name it.
fn first_disk(bus: Bus) -> &'static str {
    match bus {
        Bus::Virtio => "/dev/vda",
        Bus::Nvme => "/dev/nvme0n1",
    }
}

/// The disk of this number, as a word for the guest's shell.
fn find_disk(bus: Bus, number: usize) -> String {
    match bus {
        Bus::Virtio => format!("/dev/vd{}", ["a", "b"][number]),
        Bus::Nvme => {
            format!("/dev/$(cd /sys/block; grep -lx {} nvme0n?/nsid | sed s,/.*,,)", number + 1)
        }
    }
}

/// Shell commands that make a bare guest fit to work in. One that has booted fully has its
/// file systems already, and keeps them.
pub fn setup(vm: &Vm, has_files: bool) -> String {
    let mut script = "export PATH=${PATH:+$PATH:}/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
        export HOME=/tmp TMPDIR=/tmp
        stty -echo 2>/dev/null
        [ -e /proc/self ] || { mkdir -p /proc /sys /dev /tmp; mount -t proc proc /proc
          mount -t sysfs sys /sys; mount -t devtmpfs dev /dev; mkdir -p /dev/shm
          mount -t tmpfs shm /dev/shm; mount -t tmpfs tmp /tmp; ip link set lo up; } 2>/dev/null
        cd /tmp\n"
        .to_owned();
    if has_files {
        let disk = find_disk(vm.bus, vm.disk.iter().count());
        script += &format!("mkdir -p {FILES} && mount {disk} {FILES} || echo \"$MARK end 1\"\n");
    }
    script
}

/// A located guest's command line. Its console is on standard input and output, it has no
/// network, and nothing that it writes reaches its disks' files.
pub fn command(
    vm: &Vm,
    accelerator: Accelerator,
    append: &str,
    files: Option<&Path>,
) -> Vec<OsString> {
    // One host thread for each vCPU, as under KVM. As Intel's, the CPU calls for the mitigations.
    let (accelerator, cpu) = match accelerator {
        Accelerator::Kvm => ("kvm", "host"),
        _ => ("tcg,thread=multi", "max,vendor=GenuineIntel,la57=off"),
    };
    // From version 11, threads always have names, and the option is on its way out.
    let major = version().and_then(|version| version.split('.').next()?.parse::<u32>().ok());
    let names = if major < Some(11) { " -name debug-threads=on" } else { "" };
    let mut line = format!(
        "{QEMU}{names} -accel {accelerator} -cpu {cpu} -smp {} -m {}M -nodefaults \
         -display none -serial stdio -no-reboot",
        vm.cpus,
        vm.memory.as_u64() >> 20
    );
    let disks: Vec<&Path> = vm.disk.as_deref().into_iter().chain(files).collect();
    if vm.bus == Bus::Nvme && !disks.is_empty() {
        line += " -device nvme,serial=guest";
    }
    let mut words: Vec<OsString> = line.split(' ').map(Into::into).collect();
    for (at, disk) in disks.into_iter().enumerate() {
        let format = if disk.extension() == Some("qcow2".as_ref()) { "qcow2" } else { "raw" };
        // A comma would begin another option.
        let file = disk.to_string_lossy().replace(',', ",,");
        let drive = format!("if=none,id=disk{at},snapshot=on,format={format},file={file}");
        let attached = match vm.bus {
            Bus::Virtio => format!("virtio-blk-pci,drive=disk{at}"),
            Bus::Nvme => format!("nvme-ns,drive=disk{at},nsid={}", at + 1),
        };
        words.extend(["-drive".into(), drive, "-device".into(), attached].map(Into::into));
    }
    if let Some(kernel) = &vm.kernel {
        let start = match vm.disk {
            Some(_) => format!("root={} rw rootwait init=/bin/sh", first_disk(vm.bus)),
            None => "rdinit=/bin/sh".into(),
        };
        let options = format!("console=ttyS0 panic=-1 quiet {start} {} {append}", vm.append);
        words.extend(["-kernel".into(), kernel.into(), "-append".into(), options.into()]);
    }
    words.extend(vm.initramfs.iter().flat_map(|file| ["-initrd".into(), file.into()]));
    words
}
