//! Asks the kernel how well the wall clock is kept.

use std::io;
use std::time::Duration;

/// The clock's error, as the time service last estimated it. `None` if the clock is not synchronised.
#[allow(unsafe_code)]
pub fn clock_error() -> io::Result<Option<Duration>> {
    // SAFETY: the structure is all numbers, and with no modes set the call only fills it in.
    let (state, clock) = unsafe {
        let mut clock: libc::timex = std::mem::zeroed();
        (libc::adjtimex(&raw mut clock), clock)
    };
    match state {
        -1 => Err(io::Error::last_os_error()),
        libc::TIME_ERROR => Ok(None),
        _ => Ok(Some(Duration::from_micros(clock.esterror.max(0) as u64))),
    }
}
