//! Asynchronous write protection: the kernel lifts it by itself at the first write, and
//! `PAGEMAP_SCAN` reports those pages and protects them again.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;

use linux_raw_sys::general::{
    PAGE_IS_WRITTEN, PM_SCAN_CHECK_WPASYNC, PM_SCAN_WP_MATCHING, UFFD_API, UFFD_FEATURE_WP_ASYNC,
    UFFD_FEATURE_WP_UNPOPULATED, UFFD_USER_MODE_ONLY, UFFDIO_REGISTER_MODE_WP, page_region,
    pm_scan_arg, uffdio_api, uffdio_range, uffdio_register,
};
use linux_raw_sys::ioctl::{UFFDIO_API, UFFDIO_REGISTER};
use rustix::ioctl::opcode::read_write;
use rustix::mm::{UserfaultfdFlags, userfaultfd};

use crate::tracker::Span;

const PAGEMAP_SCAN: u32 = read_write::<pm_scan_arg>(b'f', 16) as _;
const RANGES_AT_ONCE: usize = 512;

#[derive(Debug)]
pub(crate) struct Userfaultfd {
    _registration: OwnedFd,
    pagemap: File,
    span: Span,
    found: Vec<page_region>,
}

/// # Safety
/// `argument` must be what `request` takes, with live memory behind its addresses.
unsafe fn ioctl<T>(
    fd: &impl std::os::fd::AsRawFd,
    request: u32,
    argument: &mut T,
) -> io::Result<usize> {
    // SAFETY: the caller's promise.
    let answer = unsafe { libc::ioctl(fd.as_raw_fd(), request as _, std::ptr::from_mut(argument)) };
    usize::try_from(answer).map_err(|_| io::Error::last_os_error())
}

impl Userfaultfd {
    pub fn new(span: Span) -> io::Result<Self> {
        // That flag spares us a privilege. No fault is ever sent to us, so it loses nothing.
        let flags =
            UserfaultfdFlags::CLOEXEC | UserfaultfdFlags::from_bits_retain(UFFD_USER_MODE_ONLY);
        let features = (UFFD_FEATURE_WP_ASYNC | UFFD_FEATURE_WP_UNPOPULATED).into();
        let mut api = uffdio_api { api: UFFD_API.into(), features, ioctls: 0 };
        let range = uffdio_range { start: span.start as u64, len: span.len as u64 };
        let mut register =
            uffdio_register { range, mode: UFFDIO_REGISTER_MODE_WP.into(), ioctls: 0 };
        // SAFETY: each request gets its own structure, and this mode changes no contents.
        let registration = unsafe {
            let fd = userfaultfd(flags)?;
            ioctl(&fd, UFFDIO_API, &mut api).map_err(|error| {
                io::Error::new(error.kind(), format!("{error}; it needs Linux 6.7 or later"))
            })?;
            ioctl(&fd, UFFDIO_REGISTER, &mut register)?;
            fd
        };
        let found = vec![page_region { start: 0, end: 0, categories: 0 }; RANGES_AT_ONCE];
        let pagemap = File::open("/proc/self/pagemap")?;
        let mut tracker = Self { _registration: registration, pagemap, span, found };
        tracker.take(drop).map(|()| tracker)
    }

    pub fn take(&mut self, mut each: impl FnMut(Range<usize>)) -> io::Result<()> {
        let Span { start, len } = self.span;
        let mut scan = pm_scan_arg {
            size: size_of::<pm_scan_arg>() as u64,
            flags: (PM_SCAN_WP_MATCHING | PM_SCAN_CHECK_WPASYNC).into(),
            start: start as u64,
            end: (start + len) as u64,
            walk_end: 0,
            vec: 0,
            vec_len: self.found.len() as u64,
            max_pages: 0,
            category_inverted: 0,
            category_mask: PAGE_IS_WRITTEN.into(),
            category_anyof_mask: 0,
            return_mask: PAGE_IS_WRITTEN.into(),
        };
        while scan.start < scan.end {
            scan.vec = self.found.as_mut_ptr() as u64;
            // SAFETY: `vec` has room for `vec_len` ranges.
            let count = unsafe { ioctl(&self.pagemap, PAGEMAP_SCAN, &mut scan) }?;
            for range in &self.found[..count] {
                each(range.start as usize - start..range.end as usize - start);
            }
            scan.start = scan.walk_end;
        }
        Ok(())
    }
}
