//! Write protection by `mprotect`: a handler of SIGSEGV notes each page's first write.

use std::ffi::{c_int, c_void};
use std::io;
use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock, PoisonError, RwLock};

use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};
use rustix::mm::{MprotectFlags, mprotect};

use crate::marks::Marker;
use crate::tracker::Span;

/// From <asm-generic/siginfo.h>: the page is mapped, but not for this access.
const SEGV_ACCERR: c_int = 2;

/// Opening pages can split a mapping in three, and a process may by default have 65,530. All
/// regions together keep to half of that, so that the rest of the program can still map memory.
const MOST_OPENINGS: usize = 16_000;

static OPENINGS: AtomicUsize = AtomicUsize::new(0);
/// The handler may take this lock: its writers touch no region, so none faults while holding it.
static WATCHED: RwLock<Vec<ProtectedRange>> = RwLock::new(Vec::new());
static PREVIOUS: OnceLock<nix::Result<SigAction>> = OnceLock::new();

#[derive(Clone, Debug)]
struct ProtectedRange {
    span: Span,
    page: usize,
    written: Marker,
    /// Its part of `OPENINGS`.
    openings: Arc<AtomicUsize>,
}

impl ProtectedRange {
    fn protect(&self, bytes: Range<usize>, flags: MprotectFlags) -> io::Result<()> {
        let start = (self.span.start + bytes.start) as *mut c_void;
        // SAFETY: the pages are the region's, and stay readable. A write to them is handled.
        Ok(unsafe { mprotect(start, bytes.len(), flags | MprotectFlags::READ) }?)
    }

    fn close_account(&self) {
        OPENINGS.fetch_sub(self.openings.swap(0, Relaxed), Relaxed);
    }

    /// Where mappings run short the whole region is opened, which takes none.
    fn open(&self, bytes: Range<usize>) -> bool {
        let pages = bytes.start / self.page * self.page..bytes.end.next_multiple_of(self.page);
        self.openings.fetch_add(1, Relaxed);
        let short = OPENINGS.fetch_add(1, Relaxed) >= MOST_OPENINGS;
        [pages, 0..self.span.len].into_iter().skip(usize::from(short)).any(|pages| {
            self.written.mark(pages.clone());
            self.protect(pages, MprotectFlags::WRITE).is_ok()
        })
    }
}

extern "C" fn on_fault(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel passes a valid `siginfo_t`, and that of SIGSEGV has an address.
    let (code, address) = unsafe { ((*info).si_code, (*info).si_addr() as usize) };
    // SAFETY: the C library gives each thread a valid place for it.
    let errno = unsafe { *libc::__errno_location() };
    let opens = |watch: &ProtectedRange| {
        let at = address.wrapping_sub(watch.span.start);
        at < watch.span.len && watch.open(at..at + 1)
    };
    let ours = code == SEGV_ACCERR
        && WATCHED.read().unwrap_or_else(PoisonError::into_inner).iter().any(opens);
    // SAFETY: as above.
    unsafe { *libc::__errno_location() = errno };
    match PREVIOUS.get().and_then(|old| old.ok()).map(|old| old.handler()) {
        _ if ours => {}
        Some(SigHandler::SigAction(handler)) => handler(signal, info, context),
        Some(SigHandler::Handler(handler)) => handler(signal),
        // SAFETY: both calls are async-signal-safe. The signal ends the process once we return.
        _ => unsafe {
            libc::signal(signal, libc::SIG_DFL);
            libc::raise(signal);
        },
    }
}

#[derive(Debug)]
pub(crate) struct Mprotect(ProtectedRange);

impl Mprotect {
    pub fn new(span: Span) -> io::Result<Self> {
        let flags = SaFlags::SA_ONSTACK | SaFlags::SA_RESTART;
        let action = SigAction::new(SigHandler::SigAction(on_fault), flags, SigSet::all());
        // SAFETY: the handler allocates nothing, and makes only system calls and atomic writes.
        (*PREVIOUS.get_or_init(|| unsafe { sigaction(Signal::SIGSEGV, &action) }))?;
        let page = rustix::param::page_size();
        let tracker = Self(ProtectedRange {
            span,
            page,
            written: Marker::new(span.len, page),
            openings: Arc::default(),
        });
        WATCHED.write().unwrap_or_else(PoisonError::into_inner).push(tracker.0.clone());
        tracker.take(drop).map(|()| tracker)
    }

    /// Makes these bytes writable ahead of time.
    pub fn open(&self, bytes: Range<usize>) {
        if !self.0.written.covers(&bytes) {
            self.0.open(bytes);
        }
    }

    pub fn take(&self, each: impl FnMut(Range<usize>)) -> io::Result<()> {
        self.0.protect(0..self.0.span.len, MprotectFlags::empty())?;
        self.0.close_account();
        self.0.written.take(each);
        Ok(())
    }
}

impl Drop for Mprotect {
    fn drop(&mut self) {
        self.0.close_account();
        let mut watched = WATCHED.write().unwrap_or_else(PoisonError::into_inner);
        watched.retain(|watch| watch.span.start != self.0.span.start);
    }
}
