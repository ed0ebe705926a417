//! Finds what an operator names by cgroup, unit, program, container or domain. It only reads.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::path::{Component, Path, PathBuf};
use std::time::Instant;
use std::{fmt, fs};

use glob::Pattern;

use super::containers::{self, DockerNames, Runtime};
use super::target::{Root, Target};
use crate::cgroup;
use crate::procfs::procs::Procs;
use crate::procfs::{scripts, vms};

const LONGEST_PATTERN: usize = 512;
/// As the runtimes print ids. Anything shorter could as well be a name.
const SHORT_ID: usize = 12;
const UNIT_TYPES: [&str; 4] = [".service", ".scope", ".slice", ".socket"];
/// The kernel keeps this much of a process's name.
const NAME_BYTES: usize = 15;

/// What a [`Selector`]'s pattern is matched against.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A cgroup v2 path.
    Cgroup,
    /// A systemd unit's name.
    Unit,
    /// A program's path, or its bare name.
    Exe,
    /// A Docker or Podman container's name or id.
    Container,
    /// A libvirt domain's name.
    Libvirt,
}

impl fmt::Display for Kind {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// A checked shell pattern, and what it is matched against.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Selector {
    kind: Kind,
    pattern: Pattern,
}

impl Selector {
    /// The error says what is wrong with the pattern.
    pub fn new(kind: Kind, text: &str) -> Result<Self, String> {
        let climbs = Path::new(text).components().any(|part| part == Component::ParentDir);
        let fault = match kind {
            _ if !(1..=LONGEST_PATTERN).contains(&text.len()) => "must have 1 to 512 bytes",
            _ if text.contains("**") => "may have no **",
            _ if climbs => "may not have .. in it",
            Kind::Exe if text.contains('/') && !text.starts_with('/') => {
                "must be an absolute path or a bare name"
            }
            Kind::Unit | Kind::Container | Kind::Libvirt if text.contains('/') => {
                "must be a name, not a path"
            }
            _ => {
                let bare = kind == Kind::Unit && !UNIT_TYPES.iter().any(|end| text.ends_with(end));
                let pattern =
                    Pattern::new(&format!("{text}{}", if bare { ".service" } else { "" }));
                let pattern = pattern.map_err(|e| format!("{kind} is no pattern: {}", e.msg))?;
                return Ok(Self { kind, pattern });
            }
        };
        Err(format!("{kind} {fault}"))
    }

    /// What it is matched against.
    pub fn kind(&self) -> Kind {
        self.kind
    }

    /// Whether it has no wildcard.
    pub fn is_literal(&self) -> bool {
        !self.pattern.as_str().contains(['*', '?', '['])
    }

    fn matches(&self, name: &str) -> bool {
        self.pattern.matches(name)
    }

    /// systemd puts _ before a cgroup's name if that could be taken for a controller's file.
    pub(crate) fn matches_unit(&self, cgroup: &str) -> bool {
        self.matches(cgroup.strip_prefix('_').unwrap_or(cgroup))
    }

    /// The pattern of each part of a path. Matched whole, a path could take exponential time.
    fn parts(path: &Path) -> Vec<Pattern> {
        let part = |part: &OsStr| Pattern::new(&part.to_string_lossy()).unwrap_or_default();
        path.iter().map(part).collect()
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} {}", self.kind, self.pattern)
    }
}

/// One thing that a selector matches.
#[derive(Clone, Debug)]
pub struct Match {
    /// What tells it from the other matches: a name, or a PID.
    pub label: String,
    /// What to register.
    pub target: Target,
}

/// Looks up selectors.
#[derive(Debug)]
pub struct Finder {
    procs: Procs,
    /// Where cgroup v2 is mounted.
    mount: Option<PathBuf>,
    docker: DockerNames,
    podman: BTreeMap<PathBuf, String>,
}

impl Finder {
    /// A finder that reads from this procfs.
    pub fn new(proc_root: &Path) -> Self {
        let procs = Procs::new(proc_root);
        let (docker, podman) = Default::default();
        Self { mount: procs.cgroup_dir("", "/"), procs, docker, podman }
    }

    /// What `selector` matches now, parents first. For an ordinary `user`, only what is theirs.
    /// Programs are looked for among `candidates`, or without them, among all processes. Docker
    /// is waited for until `deadline` at most.
    pub fn find(
        &mut self,
        selector: &Selector,
        user: Option<u32>,
        candidates: Option<&[i32]>,
        deadline: Instant,
    ) -> Vec<Match> {
        if selector.kind == Kind::Exe {
            let pids = candidates.map_or_else(|| self.procs.all(), <[i32]>::to_vec);
            return self.programs(selector, user, pids);
        }
        if selector.kind == Kind::Libvirt {
            let domains = vms::domains(&self.procs, user, |name| selector.matches(name));
            let describe = |(label, pid)| Some(process(label, &self.procs.stat(pid)?, user));
            return domains.into_iter().filter_map(describe).collect();
        }
        let Some(mount) = self.mount.clone() else { return Vec::new() };
        let top = match user {
            Some(uid) => mount.join(format!("user.slice/user-{uid}.slice/user@{uid}.service")),
            None => mount.clone(),
        };
        let named = |dir: PathBuf| Some((cgroup::name(&dir).to_owned(), dir));
        let found: Vec<(String, PathBuf)> = match selector.kind {
            Kind::Cgroup => paths(selector, &mount).into_iter().filter_map(named).collect(),
            Kind::Unit => {
                let units = cgroup::walk(&top, |dir| cgroup::name(dir).ends_with(".slice"));
                let units = units.into_iter().skip(1).filter_map(named);
                units.filter(|(name, _)| selector.matches_unit(name)).collect()
            }
            _ => self.containers(selector, &top, user.unwrap_or(0), deadline),
        };
        let container = selector.kind == Kind::Container;
        let theirs = |dir: &Path| user.is_none() || cgroup::freezer_owner(dir) == user;
        let found =
            found.into_iter().filter(|(_, dir)| theirs(dir) && cgroup::is(dir, "populated"));
        found
            .map(|(label, dir)| Match { label, target: Target::Cgroup { dir, container } })
            .collect()
    }

    fn programs(&self, selector: &Selector, user: Option<u32>, pids: Vec<i32>) -> Vec<Match> {
        let pattern = selector.pattern.as_str();
        // The kernel knows a program by its real path, and /bin is often a link. An ordinary user's
        // path could lead into a hung mount, so their client resolves it.
        let resolve = pattern.starts_with('/') && user.is_none() && !pids.is_empty();
        let real = resolve.then(|| fs::canonicalize(pattern).ok()).flatten();
        let parts = Selector::parts(pattern.as_ref());
        let is_it = |path: &PathBuf| {
            let each =
                parts.iter().zip(path).all(|(part, name)| part.matches(&name.to_string_lossy()));
            real.as_ref() == Some(path) || each && path.iter().count() == parts.len()
        };
        let runs_it = |pid: &i32| {
            // Kernel threads have no program.
            let Some(path) = self.procs.program(*pid) else { return false };
            let named = |name: &str| parts.last().is_some_and(|last| last.matches(name));
            let script = || scripts::script(&self.procs, *pid, named);
            if pattern.starts_with('/') {
                return is_it(&path) || script().as_ref().is_some_and(is_it);
            }
            // A program that was started through a link has that name only in `comm`.
            let called = |name: String| {
                selector.matches(&name) || name.len() == NAME_BYTES && pattern.starts_with(&name)
            };
            selector.matches(cgroup::name(&path))
                || self.procs.name(*pid).is_some_and(called)
                || script().is_some()
        };
        let theirs = |pid: &i32| {
            user.is_none_or(|uid| self.procs.status(*pid).is_some_and(|s| s.real_uid == uid))
        };
        let found = pids.into_iter().filter(theirs).filter(runs_it);
        let mut found: Vec<_> = found.filter_map(|pid| self.procs.stat(pid)).collect();
        found.sort_by_key(|stat| (stat.starttime, stat.pid));
        found.iter().map(|stat| process(stat.pid.to_string(), stat, user)).collect()
    }

    /// Only in cgroups of `uid`'s: anyone can give a cgroup of their own a container's name.
    fn containers(
        &mut self,
        selector: &Selector,
        top: &Path,
        uid: u32,
        deadline: Instant,
    ) -> Vec<(String, PathBuf)> {
        let enter =
            |dir: &Path| containers::identify(dir).is_none() && cgroup::owner(dir) == Some(uid);
        let pattern = selector.pattern.as_str();
        self.podman.retain(|dir, _| dir.exists());
        let mut found = Vec::new();
        for dir in cgroup::walk(top, enter) {
            let Some((runtime, id)) = containers::identify(&dir) else { continue };
            let name = match runtime {
                _ if pattern.len() >= SHORT_ID && id.starts_with(pattern) => {
                    found.push((id[..SHORT_ID].to_owned(), dir));
                    continue;
                }
                Runtime::Docker if uid == 0 => {
                    self.docker.get(id, deadline.saturating_duration_since(Instant::now()))
                }
                Runtime::Docker => None,
                Runtime::Podman => {
                    let known = self.podman.get(&dir).cloned();
                    let name = known.or_else(|| containers::podman_name(&self.procs, &dir, id));
                    self.podman.extend(name.clone().map(|name| (dir.clone(), name)));
                    name
                }
            };
            let name = name.unwrap_or_else(|| id[..SHORT_ID].to_owned());
            found.extend(selector.matches(&name).then_some((name, dir)));
        }
        found
    }
}

fn process(label: String, stat: &procfs::process::Stat, user: Option<u32>) -> Match {
    let root = Root { start: Some(stat.starttime), unasked: user.is_none(), ..Root::new(stat.pid) };
    Match { label, target: Target::Process(root) }
}

/// A path may be given as `/proc/PID/cgroup` has it, or with the mount point before it.
fn paths(selector: &Selector, mount: &Path) -> Vec<PathBuf> {
    let given = Path::new(selector.pattern.as_str());
    let below = given.strip_prefix(mount).or(given.strip_prefix("/")).unwrap_or(given);
    if selector.is_literal() {
        return vec![mount.components().chain(below.components()).collect()];
    }
    let parts = Selector::parts(below);
    let depth = |dir: &Path| dir.iter().count() - mount.iter().count();
    let on_the_way = |dir: &Path| {
        let part = depth(dir).checked_sub(1).and_then(|at| parts.get(at));
        part.is_some_and(|part| part.matches(cgroup::name(dir)))
    };
    let mut dirs = cgroup::walk(mount, |dir| depth(dir) < parts.len() && on_the_way(dir));
    dirs.retain(|dir| depth(dir) == parts.len() && on_the_way(dir));
    dirs.sort();
    dirs
}
