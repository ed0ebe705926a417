//! What the command tells the library, through the environment.

/// Holds a [`Mode`].
pub const MODE: &str = "CONSOLIDATOR_FIT";
/// Names the ledger's file. Without one, other fitted processes count as outside load.
pub const LEDGER: &str = "CONSOLIDATOR_FIT_LEDGER";
/// Holds a [`Budget`](crate::budget::Budget).
pub const BUDGET: &str = "CONSOLIDATOR_FIT_BUDGET";
/// The workers of `pytest -n auto`, which may count the machine's cores in a way that nothing else reaches.
pub const XDIST_WORKERS: &str = "PYTEST_XDIST_AUTO_NUM_WORKERS";
/// The variables by which OpenMP binds its threads, each with the values that mean it does not.
pub const BINDINGS: [(&str, &[&str]); 4] = [
    ("OMP_PROC_BIND", &["false"]),
    ("KMP_AFFINITY", &["none", "disabled"]),
    ("OMP_PLACES", &[]),
    ("GOMP_CPU_AFFINITY", &[]),
];
/// Names a file to which every change of width is appended.
pub const LOG: &str = "CONSOLIDATOR_FIT_LOG";
/// Names the file of a daemon's [leases](crate::lease).
pub const LEASES: &str = "CONSOLIDATOR_LEASES";
/// If this is `off`, waits are left as they are.
pub const CALM: &str = "CONSOLIDATOR_CALM";
/// Has MPICH yield after [`MPICH_POLLS`] polls that found nothing.
pub const MPICH_THROTTLE: &str = "MPIR_CVAR_CH4_PROGRESS_THROTTLE";
/// Enough for a message that is on its way.
pub const MPICH_POLLS: u32 = 10;
/// A way to switch that on which a person is unlikely to write, so that the library knows it for ours.
pub const OUR_YES: &str = "YES";
/// Under `fit`, a thread that OpenBLAS no longer uses spins for 2^24 cycles, and not 2^26 or 2^28.
pub const OPENBLAS_TIMEOUT: (&str, &str) = ("OPENBLAS_THREAD_TIMEOUT", "24");
/// What the library calls its thread, by which the daemon knows a process that it can calm.
pub const THREAD: &core::ffi::CStr = c"cons-fit";
/// How many seccomp filters are known to spare the library's calls, in three digits. A process that has
/// more is not fitted.
pub const FILTERS: &str = "CONSOLIDATOR_FIT_FILTERS";
/// The library's file name.
pub const LIBRARY: &str = "libconsolidator-fit.so";
/// Another name for it. glibc comes with a library of this name, which does nothing and which no program
/// needs. So the loader has something to find, and stays silent, on a machine that lacks ours.
pub const ALIAS: &str = "libpcprofile.so";
/// In `LD_PRELOAD` and `LD_LIBRARY_PATH`, glibc's loader replaces this with the program's kind of CPU.
pub const PLATFORM: &str = "${PLATFORM}";
/// The most CPUs that a kernel can be built for.
pub const MOST_CPUS: u32 = 8192;
/// The most threads that [`Mode::Threads`] can give.
pub const MOST_THREADS: u32 = 1024;

/// How widths are chosen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// No width changes, and only waits do. It is written `calm`.
    Calm,
    /// BLAS follows the load, and OpenMP is sized once. It is written `follow`.
    Follow,
    /// Every runtime is sized once. It is written `steady`.
    Steady,
    /// Every runtime gets this many threads. It is written as the number.
    Threads(u32),
}

impl Mode {
    /// `None` for any other text, such as `off`. The library then does nothing.
    pub fn parse(text: &[u8]) -> Option<Self> {
        match text {
            b"calm" => Some(Self::Calm),
            b"follow" => Some(Self::Follow),
            b"steady" => Some(Self::Steady),
            _ => crate::kernel::number(text)
                .filter(|count| (1..=u64::from(MOST_THREADS)).contains(count))
                .map(|count| Self::Threads(count as u32)),
        }
    }
}

/// Whether an entry of `LD_PRELOAD` is the library, by either name.
pub fn is_library(entry: &[u8]) -> bool {
    entry.ends_with(LIBRARY.as_bytes()) || entry == ALIAS.as_bytes()
}

/// The entries of an `LD_PRELOAD`, which may be empty.
pub fn preloads(list: &[u8]) -> impl Iterator<Item = &[u8]> {
    list.split(|byte| b": ".contains(byte))
}

/// Begins the name of each cgroup in which a daemon holds threads back.
pub const GATE: &str = "consolidator-gate-";

/// Whether a cgroup of this name is such a one. Its quota lasts for a pause, and is no limit of the job's.
pub fn is_gate(name: &[u8]) -> bool {
    name.starts_with(GATE.as_bytes())
}
