//! Every system call that the library makes, by number. The command tries them all before it fits a
//! program that is under a seccomp filter.

macro_rules! numbers {
    ($($name:ident = $x86:literal, $arm:literal;)*) => {
        $(
            #[doc = concat!("The number of `", stringify!($name), "`.")]
            pub const $name: usize = if cfg!(target_arch = "x86_64") { $x86 } else { $arm };
        )*
        /// All of them.
        pub const ALL: &[usize] = &[$($name),*];
    };
}

numbers! {
    READ = 0, 63;
    WRITE = 1, 64;
    CLOSE = 3, 57;
    SIGPROCMASK = 14, 135;
    PREAD = 17, 67;
    PWRITE = 18, 68;
    // On aarch64 it is `faccessat`.
    ACCESS = 21, 48;
    SCHED_YIELD = 24, 124;
    NANOSLEEP = 35, 101;
    GETPID = 39, 172;
    KILL = 62, 129;
    // The loader makes it, to fill in the library's path. On aarch64 it is `readlinkat`.
    READLINK = 89, 78;
    GETPPID = 110, 173;
    SIGTIMEDWAIT = 128, 137;
    GETPRIORITY = 140, 141;
    PRCTL = 157, 167;
    GETTID = 186, 178;
    SCHED_SETAFFINITY = 203, 122;
    SCHED_GETAFFINITY = 204, 123;
    TIMER_CREATE = 222, 107;
    TIMER_SETTIME = 223, 110;
    TIMER_DELETE = 226, 111;
    CLOCK_GETTIME = 228, 113;
    TGKILL = 234, 131;
    OPENAT = 257, 56;
    UNSHARE = 272, 97;
    PRLIMIT = 302, 261;
    CLOSE_RANGE = 436, 436;
}
