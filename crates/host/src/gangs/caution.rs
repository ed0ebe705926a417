//! Looks for a reason not to pause a gang, or to pause it only briefly. Nobody asked for these pauses.

use std::path::{Path, PathBuf};

use procfs::FromRead;
use procfs::process::Stat;

use super::members::GangMembers;
use crate::gate::gates::Gate;
use crate::procfs::procs::Procs;
use crate::procfs::sockets::Network;

const REAL_TIME: [i32; 3] = [libc::SCHED_FIFO, libc::SCHED_RR, libc::SCHED_DEADLINE];
/// A sound card, and the memory that a client shares with PulseAudio, PipeWire or JACK.
const AUDIO: [&str; 5] =
    ["/dev/snd/", "/memfd:pulseaudio", "/memfd:pipewire", "/dev/shm/pulse-shm", "/dev/shm/jack"];
const DISPLAY: [&str; 3] = ["/dev/input/", "/dev/fb", "/dev/vga_arbiter"];
pub(crate) const SERVING: &str = "it is serving requests";

/// What may be done with a gang.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Caution {
    Free,
    /// Something may be waiting for an answer from it.
    Briefly,
    Never(&'static str),
}

fn has_real_time_thread(procs: &Procs, pid: i32) -> bool {
    let policy = |tid| {
        Stat::from_read(procs.file(pid, &format!("task/{tid}/stat"))?.as_bytes()).ok()?.policy
    };
    procs
        .threads(pid)
        .into_iter()
        .filter_map(policy)
        .any(|policy| REAL_TIME.contains(&(policy as i32)))
}

/// Whether X11's or Wayland's clients connect to a socket of this name.
fn is_display_socket(name: &Path) -> bool {
    name.parent().is_some_and(|dir| dir.ends_with(".X11-unix"))
        || name.file_name().is_some_and(|file| file.to_string_lossy().starts_with("wayland-"))
}

pub(crate) fn judge(
    procs: &Procs,
    network: &mut Network,
    members: &[&GangMembers],
    gate: Gate,
) -> Caution {
    let pids = || members.iter().map(|gang_members| gang_members.who.pid);
    let (first, ranks) =
        (members[0].who.pid, members.iter().find_map(|gang_members| gang_members.ranks));
    let files: Vec<PathBuf> = pids().flat_map(|pid| procs.open_files(pid)).collect();
    let maps: String = pids().filter_map(|pid| procs.file(pid, "maps")).collect();
    let uses = |prefixes: &[&str]| {
        prefixes.iter().any(|prefix| {
            maps.contains(prefix)
                || files.iter().any(|file| file.to_string_lossy().starts_with(prefix))
        })
    };
    let (gpu, vm) = procs.is_gpu_job_and_vm_by(first, &files);
    let sockets = network.sockets(procs, first, &files);
    let reason = match ranks {
        _ if members.iter().any(|gang_members| gang_members.opts_out) => {
            "its environment has CONSOLIDATOR=off"
        }
        _ if maps.is_empty() => "it cannot be looked into",
        _ if pids().filter_map(|pid| procs.status(pid)).any(|status| status.traced) => {
            "it is being traced"
        }
        _ if pids().any(|pid| has_real_time_thread(procs, pid)) => "it has a real-time thread",
        _ if uses(&AUDIO) => "it plays or records audio",
        _ if uses(&DISPLAY) || sockets.names.iter().any(|name| is_display_socket(name)) => {
            "it is a display server"
        }
        _ if gpu => "it holds a GPU",
        Some((all, here)) if all > here => {
            "it has ranks on other machines, which would wait for it"
        }
        // The priority gate holds only busy threads, so whatever answers a heartbeat goes on doing so.
        _ if sockets.are_asked && gate.stops() => SERVING,
        // Ranks listen for each other.
        _ if vm
            || sockets.are_asked
            || sockets.have_clients
            || sockets.listen && ranks.is_none() =>
        {
            return Caution::Briefly;
        }
        _ => return Caution::Free,
    };
    Caution::Never(reason)
}
