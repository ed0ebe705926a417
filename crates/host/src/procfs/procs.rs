//! Reads about processes from procfs. `None` or an empty list means that the process has gone.

use std::collections::BTreeMap;
use std::fs;
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use procfs::FromRead;
use procfs::process::Stat;
use rustix::process::Signal;

/// A process can have a million descriptors, and a slot switch cannot wait for them all.
const FIRST_DESCRIPTORS: usize = 64;

#[derive(Clone, Debug)]
pub(crate) struct Procs(PathBuf);

/// The few lines of `status` that the signal gate needs. It reads them at every switch, and
/// parsing the whole file would be most of the daemon's CPU time.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Status {
    pub state: char,
    pub parent: i32,
    pub session: i32,
    pub traced: bool,
    pub real_uid: u32,
    /// How often the thread has gone to sleep.
    pub sleeps: u64,
    pending: u64,
    ignored: u64,
    caught: u64,
    blocked: u64,
}

fn has(mask: u64, signal: Signal) -> bool {
    mask >> (signal.as_raw() - 1) & 1 == 1
}

impl Status {
    pub fn is_stopped(&self) -> bool {
        self.state == 'T'
    }

    pub fn is_pending(&self, signal: Signal) -> bool {
        has(self.pending, signal)
    }

    pub fn ignores(&self, signal: Signal) -> bool {
        has(self.ignored, signal)
    }

    pub fn blocks(&self, signal: Signal) -> bool {
        has(self.blocked, signal)
    }

    /// By a handler, or by blocking it, as one does who has a thread wait for it.
    pub fn catches(&self, signal: Signal) -> bool {
        has(self.caught | self.blocked, signal)
    }
}

/// A kernel file as text. Names and paths in it may be any bytes.
pub(crate) fn text(path: impl AsRef<Path>) -> Option<String> {
    // These files report no size, so room is made first; `fs::read` would creep up on it.
    let mut bytes = Vec::with_capacity(4096);
    fs::File::open(path).ok()?.take(u64::MAX).read_to_end(&mut bytes).ok()?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}

pub(crate) fn numbers(text: &str) -> impl Iterator<Item = i32> + '_ {
    text.split_ascii_whitespace().filter_map(|word| word.parse().ok())
}

/// These processes and their descendants, each once.
pub fn descendants(proc_root: &Path, roots: &[i32]) -> Vec<u32> {
    let all = roots.iter().flat_map(|&root| Procs::new(proc_root).tree(root, roots));
    all.map(|pid| pid as u32).collect::<std::collections::BTreeSet<_>>().into_iter().collect()
}

/// A process's threads.
pub fn threads(proc_root: &Path, pid: u32) -> Vec<u32> {
    Procs::new(proc_root).threads(pid as i32).into_iter().map(|tid| tid as u32).collect()
}

fn numbered(dir: &Path) -> Vec<i32> {
    let entries = fs::read_dir(dir).into_iter().flatten();
    entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok()).collect()
}

/// Whether a cgroup is one of the priority gate's.
pub(crate) fn is_gate(dir: &Path) -> bool {
    dir.file_name().is_some_and(|name| fit::settings::is_gate(name.as_encoded_bytes()))
}

/// What a process calls itself, which may be any text.
pub fn process_name(proc_root: &Path, pid: i32) -> Option<String> {
    Procs::new(proc_root).name(pid)
}

impl Procs {
    pub fn new(root: &Path) -> Self {
        Self(root.into())
    }

    pub fn root(&self) -> &Path {
        &self.0
    }

    pub fn file(&self, pid: i32, name: &str) -> Option<String> {
        text(self.0.join(format!("{pid}/{name}")))
    }

    pub fn stat(&self, pid: i32) -> Option<Stat> {
        Stat::from_read(self.file(pid, "stat")?.as_bytes()).ok()
    }

    /// A process whose main thread has exited shows as a zombie, so another thread speaks for it.
    pub fn status(&self, pid: i32) -> Option<Status> {
        let main = self.read_status(pid, "status")?;
        if main.state != 'Z' {
            return Some(main);
        }
        let thread = |tid| self.thread_status(pid, tid);
        let mut threads = self.threads(pid).into_iter().filter_map(thread);
        Some(threads.find(|thread| !matches!(thread.state, 'Z' | 'X')).unwrap_or(main))
    }

    pub fn thread_status(&self, pid: i32, tid: i32) -> Option<Status> {
        self.read_status(pid, &format!("task/{tid}/status"))
    }

    fn read_status(&self, pid: i32, name: &str) -> Option<Status> {
        let mut status = Status::default();
        for (key, value) in self.file(pid, name)?.lines().filter_map(|l| l.split_once(":\t")) {
            let mask = || u64::from_str_radix(value, 16).ok();
            match key {
                "State" => status.state = value.chars().next()?,
                "PPid" => status.parent = value.parse().ok()?,
                "NSsid" => status.session = value.split('\t').next()?.parse().ok()?,
                "TracerPid" => status.traced = value != "0",
                "Uid" => status.real_uid = value.split('\t').next()?.parse().ok()?,
                "voluntary_ctxt_switches" => status.sleeps = value.parse().ok()?,
                "ShdPnd" => status.pending = mask()?,
                "SigBlk" => status.blocked = mask()?,
                "SigIgn" => status.ignored = mask()?,
                "SigCgt" => status.caught = mask()?,
                _ => {}
            }
        }
        Some(status)
    }

    /// How many tasks on the machine want a CPU now.
    pub fn runnable(&self) -> u32 {
        self.load().0
    }

    /// That, and the last PID that was given out.
    pub fn load(&self) -> (u32, i32) {
        let line = text(self.0.join("loadavg")).unwrap_or_default();
        let field = |at| line.trim().split([' ', '/']).nth(at).and_then(|word| word.parse().ok());
        (field(3).unwrap_or(0), field(5).unwrap_or(0) as i32)
    }

    /// The value of each variable that it was started with.
    pub fn environment(&self, pid: i32) -> BTreeMap<String, String> {
        let all = self.file(pid, "environ").unwrap_or_default();
        let pairs = all.split('\0').filter_map(|entry| entry.split_once('='));
        pairs.map(|(name, value)| (name.into(), value.into())).collect()
    }

    /// What its descriptors refer to. There may be a million.
    pub fn open_files(&self, pid: i32) -> Vec<PathBuf> {
        let fds = fs::read_dir(self.0.join(format!("{pid}/fd"))).into_iter().flatten().flatten();
        fds.filter_map(|fd| fs::read_link(fd.path()).ok()).collect()
    }

    pub fn all(&self) -> Vec<i32> {
        numbered(&self.0)
    }

    pub fn threads(&self, pid: i32) -> Vec<i32> {
        numbered(&self.0.join(format!("{pid}/task")))
    }

    /// It takes one system call, however many they are.
    pub fn thread_count(&self, pid: i32) -> usize {
        let links = fs::metadata(self.0.join(format!("{pid}/task"))).map_or(0, |dir| dir.nlink());
        (links as usize).saturating_sub(2)
    }

    /// Whether it is in a user namespace that was made for this user, as a rootless container is.
    /// They may then signal it, whatever its own uid.
    pub fn is_in_namespace_of(&self, pid: i32, uid: u32) -> bool {
        let (map, uid) = (self.file(pid, "uid_map").unwrap_or_default(), uid.to_string());
        map.lines().any(|line| line.split_whitespace().skip(1).eq([&*uid, "1"]))
    }

    /// What it calls itself, which may be any text.
    pub fn name(&self, pid: i32) -> Option<String> {
        self.file(pid, "comm")?.strip_suffix('\n').map(str::to_owned)
    }

    /// The path that its program had, even if an upgrade has since replaced the file.
    pub fn program(&self, pid: i32) -> Option<PathBuf> {
        let path = fs::read_link(self.0.join(format!("{pid}/exe"))).ok()?;
        let replaced = path.to_str().and_then(|path| path.strip_suffix(" (deleted)"));
        Some(replaced.map_or_else(|| path.clone(), PathBuf::from))
    }

    /// The children of all its threads.
    pub fn children(&self, pid: i32) -> Vec<i32> {
        let lists = self.threads(pid).into_iter().map(|tid| format!("task/{tid}/children"));
        let lists: Vec<String> = lists.filter_map(|name| self.file(pid, &name)).collect();
        lists.iter().flat_map(|list| numbers(list)).collect()
    }

    /// `pid` and its descendants, parents first, without the subtrees of `except`.
    pub fn tree(&self, pid: i32, except: &[i32]) -> Vec<i32> {
        let (mut tree, mut next) = (vec![pid], 0);
        while let Some(&parent) = tree.get(next) {
            tree.extend(self.children(parent).into_iter().filter(|pid| !except.contains(pid)));
            next += 1;
        }
        tree
    }

    /// Its parent, that one's parent, and so on, short of PID 1.
    pub fn ancestors(&self, pid: i32) -> impl Iterator<Item = Stat> + '_ {
        let parent = |child: &Stat| (child.ppid > 1).then(|| self.stat(child.ppid)).flatten();
        std::iter::successors(self.stat(pid), parent).skip(1)
    }

    /// A thread's time on a CPU, and its time waiting for one.
    pub fn run_and_wait(&self, pid: i32, tid: i32) -> Option<(Duration, Duration)> {
        self.schedstat(pid, tid).map(|(ran, waited, _)| (ran, waited))
    }

    /// The same, and how often it has been given a CPU.
    pub fn schedstat(&self, pid: i32, tid: i32) -> Option<(Duration, Duration, u64)> {
        let line = self.file(pid, &format!("task/{tid}/schedstat"))?;
        let mut counts = line.split_whitespace().map(|word| word.parse().ok());
        let mut time = || counts.next()?.map(Duration::from_nanos);
        Some((time()?, time()?, counts.next()??))
    }

    /// Whether a thread is on a CPU or waiting for one.
    pub fn is_runnable(&self, pid: i32, tid: i32) -> bool {
        let line = self.file(pid, &format!("task/{tid}/stat"));
        line.is_some_and(|line| {
            line.rsplit_once(") ").is_some_and(|(_, rest)| rest.starts_with('R'))
        })
    }

    /// Whether one of its first descriptors is the master side of a pseudo-terminal.
    pub fn holds_terminal(&self, pid: i32) -> bool {
        let fds = fs::read_dir(self.0.join(format!("{pid}/fd"))).into_iter().flatten().flatten();
        let mut files = fds.take(FIRST_DESCRIPTORS).filter_map(|fd| fs::read_link(fd.path()).ok());
        files.any(|file| file.ends_with("ptmx"))
    }

    /// Whether it has a GPU open, and whether it is a virtual machine. QEMU without KVM has
    /// nothing to show for being one but its name.
    pub fn is_gpu_job_and_vm(&self, pid: i32) -> (bool, bool) {
        self.is_gpu_job_and_vm_by(pid, &self.open_files(pid))
    }

    /// The same, given its open files.
    pub fn is_gpu_job_and_vm_by(&self, pid: i32, files: &[PathBuf]) -> (bool, bool) {
        let holds =
            |prefix: &str| files.iter().any(|file| file.to_string_lossy().starts_with(prefix));
        let program =
            self.program(pid).and_then(|path| Some(path.file_name()?.to_str()?.to_owned()));
        let qemu = program.into_iter().chain(self.name(pid)).any(|n| n.starts_with("qemu-system"));
        (
            ["/dev/nvidia", "/dev/dri/", "/dev/kfd"].into_iter().any(holds),
            qemu || holds("anon_inode:kvm-vm"),
        )
    }

    fn own_cgroup(&self, tid: i32, controller: &str) -> Option<PathBuf> {
        let listed = self.file(tid, "cgroup")?;
        let path = listed.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
            controllers.split(',').any(|name| name == controller).then_some(path)
        })?;
        self.cgroup_dir(controller, path)
    }

    /// The very cgroup that a thread is in, in the hierarchy that has the CPU controller.
    pub fn own_cpu_cgroup(&self, tid: i32) -> Option<PathBuf> {
        self.own_cgroup(tid, "cpu").or_else(|| self.own_cgroup(tid, ""))
    }

    /// The same, as it would be without the priority gate.
    pub fn cpu_cgroup(&self, tid: i32) -> Option<PathBuf> {
        self.own_cpu_cgroup(tid)?.ancestors().find(|dir| !is_gate(dir)).map(PathBuf::from)
    }

    /// The directory of the cgroup that holds all its threads, in the hierarchy that has `controller`; `""` names cgroup v2.
    pub fn cgroup(&self, pid: i32, controller: &str) -> Option<PathBuf> {
        let dir = self.own_cgroup(pid, controller)?;
        // That is its main thread's. libvirt has QEMU's in `emulator`, beside the cgroups of its other threads.
        let holds_threads = |dir: &&Path| match controller {
            _ if is_gate(dir) => true,
            "" => text(dir.join("cgroup.type")).is_some_and(|kind| kind == "threaded\n"),
            _ => dir.ends_with("emulator"),
        };
        dir.ancestors().find(|dir| !holds_threads(dir)).map(PathBuf::from)
    }

    /// Whether Linux shares the root cgroup's time among sessions first.
    pub fn has_autogroups(&self) -> bool {
        text(self.root().join("sys/kernel/sched_autogroup_enabled")).is_some_and(|it| it == "1\n")
    }

    /// KVM keeps one in its virtual machine's cgroups. No signal stops it, and it never freezes.
    pub fn is_kernel_thread(&self, pid: i32) -> bool {
        self.stat(pid).is_some_and(|stat| stat.flags & libc::PF_KTHREAD as u32 != 0)
    }

    /// Where a cgroup's path, as procfs gives it, is mounted.
    pub fn cgroup_dir(&self, controller: &str, path: &str) -> Option<PathBuf> {
        let ourselves = procfs::process::Process::new_with_root(self.0.join("self")).ok()?;
        ourselves.mountinfo().ok()?.into_iter().find_map(|mount| {
            let serves = match controller {
                "" => mount.fs_type == "cgroup2",
                _ => mount.fs_type == "cgroup" && mount.super_options.contains_key(controller),
            };
            let below = Path::new(path).strip_prefix(&mount.root).ok().filter(|_| serves)?;
            Some(mount.mount_point.components().chain(below.components()).collect())
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gpu_or_a_vm_among_the_open_files_is_noticed() {
        let root = tempfile::tempdir().unwrap();
        for (pid, device) in
            [(7, "/dev/dri/renderD128"), (8, "anon_inode:kvm-vm"), (9, "/dev/null")]
        {
            fs::create_dir_all(root.path().join(format!("{pid}/fd"))).unwrap();
            std::os::unix::fs::symlink(device, root.path().join(format!("{pid}/fd/3"))).unwrap();
        }
        let found = [7, 8, 9].map(|pid| Procs::new(root.path()).is_gpu_job_and_vm(pid));
        assert_eq!(found, [(true, false), (false, true), (false, false)]);
    }

    #[test]
    fn an_odd_process_name_shifts_no_field() {
        use std::os::unix::ffi::OsStrExt;
        let dir = tempfile::tempdir().unwrap();
        for name in [&b"a) S 1 (b"[..], b"\nPPid:\t1\n\xff"] {
            let link = dir.path().join(std::ffi::OsStr::from_bytes(name));
            std::os::unix::fs::symlink("/bin/sh", &link).unwrap();
            let mut child = std::process::Command::new(link)
                .args(["-c", "echo; read _"])
                .stdin(std::process::Stdio::piped())
                .stdout(std::process::Stdio::piped())
                .spawn()
                .unwrap();
            child.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
            let (procs, pid) = (Procs::new(Path::new("/proc")), child.id() as i32);
            let (stat, status) = (procs.stat(pid), procs.status(pid));
            child.wait().unwrap();
            let (stat, us) = (stat.unwrap(), std::process::id() as i32);
            assert_eq!(stat.comm, String::from_utf8_lossy(name));
            assert_eq!((stat.ppid, status.unwrap().parent), (us, us));
        }
    }
}
