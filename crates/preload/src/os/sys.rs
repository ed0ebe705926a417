//! System calls. Made directly, they leave `errno` alone and pass by other preloaded libraries.

use core::arch::asm;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::SeqCst;

pub use fit::calls::*;

pub const AT_FDCWD: usize = -100_isize as usize;
pub const PROCESS_CLOCK: i32 = 2;
pub const THREAD_CLOCK: i32 = 3;
const BOOT_CLOCK: i32 = 7;

static SANDBOXED: AtomicBool = AtomicBool::new(false);

/// From now on every call fails without being made, here and in the children of forks.
pub fn enter_sandbox() {
    SANDBOXED.store(true, SeqCst);
}

pub fn is_sandboxed() -> bool {
    SANDBOXED.load(SeqCst)
}

/// A number that no other live thread of the process has. It takes no system call.
pub fn thread_pointer() -> usize {
    let pointer;
    // SAFETY: this only reads what the C library has set up for each thread.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("mov {}, fs:0", out(reg) pointer, options(nostack, readonly));
        #[cfg(target_arch = "aarch64")]
        asm!("mrs {}, tpidr_el0", out(reg) pointer, options(nostack, nomem));
    }
    pointer
}

/// `None` if the call fails.
///
/// # Safety
///
/// The arguments must be valid for the call. Those that are left out are zero.
pub unsafe fn call<const N: usize>(number: usize, given: [usize; N]) -> Option<usize> {
    // SAFETY: the caller vouches for the arguments.
    (!is_sandboxed()).then(|| unsafe { call_even_in_sandbox(number, given) })?
}

/// # Safety
///
/// As for [`call`].
pub unsafe fn call_even_in_sandbox<const N: usize>(
    number: usize,
    given: [usize; N],
) -> Option<usize> {
    let [a, b, c, d] = [0, 1, 2, 3].map(|at| given.get(at).copied().unwrap_or(0));
    let result: isize;
    // SAFETY: this is the kernel's calling convention, and the caller vouches for the rest.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("syscall", inlateout("rax") number => result, in("rdi") a, in("rsi") b, in("rdx") c,
            in("r10") d, lateout("rcx") _, lateout("r11") _, options(nostack));
        #[cfg(target_arch = "aarch64")]
        asm!("svc 0", in("x8") number, inlateout("x0") a => result, in("x1") b, in("x2") c,
            in("x3") d, options(nostack));
    }
    usize::try_from(result).ok()
}

/// The address of a value that the kernel reads.
pub fn from<T: ?Sized>(value: &T) -> usize {
    core::ptr::from_ref(value).expose_provenance()
}

/// The address of a value that the kernel writes.
pub fn into<T: ?Sized>(value: &mut T) -> usize {
    core::ptr::from_mut(value).expose_provenance()
}

fn with_numbers<const N: usize>(number: usize, given: [usize; N]) -> Option<usize> {
    // SAFETY: this file uses it only for calls that take no pointer and close nothing.
    unsafe { call(number, given) }
}

pub fn pid() -> u32 {
    with_numbers(GETPID, []).unwrap_or(0) as u32
}

pub fn parent() -> u32 {
    with_numbers(GETPPID, []).unwrap_or(0) as u32
}

pub fn tid() -> u32 {
    with_numbers(GETTID, []).unwrap_or(0) as u32
}

pub fn exists(pid: u32) -> bool {
    pid as i32 > 0 && with_numbers(KILL, [pid as usize, 0]).is_some()
}

pub fn signal_own_thread(tid: u32, signal: usize) {
    with_numbers(TGKILL, [pid() as usize, tid as usize, signal]);
}

pub fn has_thread(tid: u32) -> bool {
    with_numbers(TGKILL, [pid() as usize, tid as usize, 0]).is_some()
}

pub fn yield_cpu() {
    with_numbers(SCHED_YIELD, []);
}

/// Whether this thread has a low priority. The kernel answers with 20 less the niceness.
pub fn is_nice() -> bool {
    with_numbers(GETPRIORITY, [0, 0]).is_some_and(|priority| priority < 20)
}

pub fn timespec(micros: u64) -> [u64; 2] {
    [micros / 1_000_000, micros % 1_000_000 * 1000]
}

pub fn sleep(micros: u64) {
    // SAFETY: the kernel only reads the time.
    unsafe { call(NANOSLEEP, [from(&timespec(micros))]) };
}

/// A clock's time in microseconds. `None` if it is that of a thread that has ended.
pub fn clock(id: i32) -> Option<u64> {
    let mut time = [0_u64; 2];
    // SAFETY: `time` has the layout of a timespec.
    unsafe { call(CLOCK_GETTIME, [id as usize, into(&mut time)]) }?;
    Some(time[0] * 1_000_000 + time[1] / 1000)
}

/// The clock of a thread's CPU time.
pub fn clock_of(tid: u32) -> i32 {
    const SCHEDULED_TIME_OF_A_THREAD: i32 = 6;
    !(tid as i32) << 3 | SCHEDULED_TIME_OF_A_THREAD
}

/// In microseconds. `None` unless it is a live thread of this process.
pub fn cpu_time_of(tid: u32) -> Option<u64> {
    clock(clock_of(tid))
}

/// Microseconds since boot.
pub fn now() -> u64 {
    clock(BOOT_CLOCK).unwrap_or(0)
}

/// Blocks the signals of a set for this thread until it is dropped.
pub struct Blocked(u64);

impl Blocked {
    /// All but number 33, by which glibc has every thread follow a `setuid`.
    pub fn all() -> Self {
        const SIG_BLOCK: usize = 0;
        let (all, mut before) = (!(1_u64 << 32), 0);
        // SAFETY: both sets have the kernel's size.
        unsafe { call(SIGPROCMASK, [SIG_BLOCK, from(&all), into(&mut before), 8]) };
        Self(before)
    }
}

impl Drop for Blocked {
    fn drop(&mut self) {
        const SIG_SETMASK: usize = 2;
        // SAFETY: the set has the kernel's size.
        unsafe { call(SIGPROCMASK, [SIG_SETMASK, from(&self.0), 0, 8]) };
    }
}

/// Whether a file may be of any size. A write past a limit would kill the program.
pub fn files_are_unlimited() -> bool {
    const RLIMIT_FSIZE: usize = 1;
    let mut limits = [0_u64; 2];
    // SAFETY: `limits` has the layout of an rlimit64.
    unsafe { call(PRLIMIT, [0, RLIMIT_FSIZE, 0, into(&mut limits)]) };
    limits[0] == u64::MAX
}
