//! Searches processes' open files for GPUs and virtual machines, and names their program. A server can
//! have a million files, and reading a command line can block, so that is done on a thread of its own.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::mpsc::{Receiver, Sender, channel};

use rustix::event::{EventfdFlags, eventfd};

use super::procs::Procs;
use super::{machine, program};

#[derive(Debug, Default)]
pub(crate) struct Kinds {
    pub gpu: bool,
    /// The processes that are virtual machines.
    pub vms: Vec<i32>,
    /// That of the first process.
    pub program: Option<u64>,
    /// The CPUs that its cgroups let the first process use, if they limit that.
    pub quota: Option<f64>,
    /// Whether that is one rank of several.
    pub is_rank: bool,
}

/// Its thread ends when it is dropped.
#[derive(Debug)]
pub(crate) struct FileScanner {
    sender: Sender<(Vec<i32>, Sender<Kinds>)>,
    /// An eventfd, which is written to after each answer that has a GPU or a virtual machine in it.
    pub alarm: OwnedFd,
}

impl FileScanner {
    pub fn start(procs: Procs) -> io::Result<Self> {
        let (sender, questions) = channel::<(Vec<i32>, Sender<Kinds>)>();
        let alarm = eventfd(0, EventfdFlags::CLOEXEC)?;
        let bell = alarm.try_clone()?;
        let serve = move || {
            for (pids, answer) in questions {
                let program = pids.first().and_then(|pid| program::of(&procs, *pid));
                let quota = pids.first().and_then(|pid| machine::own_quota(&procs, *pid));
                let is_rank = pids.first().is_some_and(|pid| program::is_rank(&procs, *pid));
                let mut kinds = Kinds { program, quota, is_rank, ..Kinds::default() };
                for pid in pids {
                    let (gpu, vm) = procs.is_gpu_job_and_vm(pid);
                    kinds.gpu |= gpu;
                    kinds.vms.extend(vm.then_some(pid));
                }
                let is_delicate = kinds.gpu || !kinds.vms.is_empty();
                // The group may have left meanwhile.
                if answer.send(kinds).is_ok() && is_delicate {
                    let _ = rustix::io::write(&bell, &1u64.to_ne_bytes());
                }
            }
        };
        std::thread::Builder::new().name("cons-files".into()).spawn(serve)?;
        Ok(Self { sender, alarm })
    }

    /// Returns at once, with the place where the answer will come.
    pub fn scan(&self, pids: Vec<i32>) -> Receiver<Kinds> {
        let (sender, answer) = channel();
        let _ = self.sender.send((pids, sender));
        answer
    }
}
