//! OpenBLAS. Each of its routines reads the width once, and keeps nothing for the next, so the width
//! can change at any time.

use core::ffi::{CStr, c_char};
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicI32, AtomicPtr, AtomicU32};

use fit::asked::Asked;
use fit::settings::Mode;
use fit::width_log::{Reason, Width};

use super::loaded::{self, Loaded, MOST};
use super::unseen;
use crate::os::elf::Object;
use crate::os::file::Path;
use crate::os::sys;
use crate::peers::budget;
use crate::peers::limits::Limits;

/// One OpenBLAS's public getter and setter, and what has been done with them.
#[derive(Clone, Copy)]
pub struct OpenBlas {
    pub get: unsafe extern "C" fn() -> i32,
    pub set: unsafe extern "C" fn(i32),
    asked: Asked,
    /// Its width follows the load, unless the program has asked for one.
    follows: bool,
    /// Its width before we first changed it. It is zero until that has been read.
    widest: i32,
    /// What we have set it to, if that is less.
    narrowed: Option<i32>,
    /// The width that we gave it last.
    given: i32,
    full_start: Option<&'static FullStart>,
}

/// For release 0.3.28. As its pool starts, at first and after each fork, it makes buffers only for the
/// width that it has then, and a thread that has none crashes. So its pool always starts at the full
/// width, which is lowered once the buffers are made.
struct FullStart {
    /// The variable that its setter writes. The setter itself would start the pool a second time.
    width: AtomicPtr<i32>,
    /// The width that it started with. It is zero until it has.
    full: AtomicI32,
    /// The width to go on with at the next start, or zero.
    next: AtomicI32,
}

static FULL_STARTS: [FullStart; MOST] = [const {
    FullStart {
        width: AtomicPtr::new(core::ptr::null_mut()),
        full: AtomicI32::new(0),
        next: AtomicI32::new(0),
    }
}; MOST];

impl FullStart {
    fn width(&self) -> Option<&AtomicI32> {
        // SAFETY: it is null, or a variable of a runtime that is in the table, and so is loaded.
        unsafe { self.width.load(Acquire).cast::<AtomicI32>().as_ref() }
    }

    /// Call before anything that may start the pool.
    fn widen(&self) {
        self.width().inspect(|width| _ = width.fetch_max(self.full.load(Relaxed), Relaxed));
    }
}

/// Call as the OpenBLAS at this place starts a thread. It holds its own lock, so this takes none.
pub fn pool_starts(place: usize) {
    let start = &FULL_STARTS[place % MOST];
    if let Some(width) = start.width() {
        let _ = start.full.compare_exchange(0, width.load(Relaxed), Relaxed, Relaxed);
        match start.next.swap(0, Relaxed) {
            0 => {}
            next => _ = width.fetch_min(next, Relaxed),
        }
    }
}

/// Wheels rename OpenBLAS's functions, so that two builds can share a process.
fn function(object: &Object, name: &str) -> Option<usize> {
    let affixes = ["", "scipy_"]
        .into_iter()
        .flat_map(|prefix| ["", "64_", "_64"].map(|suffix| (prefix, suffix)));
    let mut names = affixes
        .map(|(prefix, suffix)| Path::of(&[prefix, "openblas_", name, suffix].map(str::as_bytes)));
    names.find_map(|name| object.defines(name.bytes()))
}

fn description(object: &Object) -> Option<&[u8]> {
    let describe = function(object, "get_config")?;
    // SAFETY: this is the function's published signature. It only joins constants into a text.
    unsafe {
        let describe = core::mem::transmute::<usize, extern "C" fn() -> *const c_char>(describe);
        Some(CStr::from_ptr(describe()).to_bytes())
    }
}

/// The address of its width, if it needs a [`FullStart`].
fn width_of_faulty_release(object: &Object) -> Option<usize> {
    let description = description(object)?;
    // The fault came in while 0.3.28 was being made.
    ["0.3.28", "0.3.27.dev"].iter().find(|release| unseen::has(description, release))?;
    object.defines(b"blas_cpu_number")
}

/// The addresses that this code may refer to. On aarch64 they are those of pages.
fn references(code: &[u8]) -> impl Iterator<Item = core::ops::Range<usize>> {
    let words =
        code.array_windows::<4>().map(|word| (word.as_ptr() as usize, i32::from_le_bytes(*word)));
    words.filter_map(|(at, word)| {
        if cfg!(target_arch = "x86_64") {
            let address = (at + 4).wrapping_add_signed(word as isize);
            return Some(address..address.wrapping_add(1));
        }
        let is_adrp = at % 4 == 0 && word as u32 & 0x9f00_0000 == 0x9000_0000;
        let pages = (word << 8 >> 13 << 2 | word >> 29 & 3) as isize;
        let page = (at & !0xfff).wrapping_add_signed(pages << 12);
        is_adrp.then_some(page..page.wrapping_add(0x1000))
    })
}

/// The cycles for which an idle thread spins, which has no setter. This takes the one variable that has
/// a value which that can have, and that the threads' own routine refers to.
pub fn timeout(blas: &Loaded) -> Option<&'static AtomicU32> {
    const ROUTINE_BYTES: usize = 1024;
    let code = blas.object().code_from(blas.routine.load(Relaxed))?;
    let code = code.get(..ROUTINE_BYTES).unwrap_or(code);
    let is_it = |word: &&AtomicU32| {
        [1 << 24, 1 << 26, 1 << 28].contains(&word.load(Relaxed))
            && references(code).any(|range| range.contains(&(word.as_ptr() as usize)))
    };
    let mut found = blas.object().short_data().filter(is_it);
    found.next().filter(|_| found.next().is_none())
}

/// The width that the user has given it, or that it has because it binds a thread to each of its `cpus`.
pub fn chosen_width(object: &Object, cpus: u32) -> Option<Width> {
    let variables = [
        "OPENBLAS_NUM_THREADS",
        "GOTO_NUM_THREADS",
        "OMP_NUM_THREADS",
        "OPENBLAS_DEFAULT_NUM_THREADS",
    ];
    let binds = object.imports().any(|name| name == b"sched_setaffinity");
    loaded::width_from(&variables)
        .or(binds.then_some(Width { threads: cpus, reason: Reason::Bound }))
}

/// The most threads that it was built for.
pub fn most_threads(object: &Object) -> Option<u32> {
    let mut words = description(object)?.split(|byte| *byte == b' ');
    Some(fit::kernel::number(words.find_map(|word| word.strip_prefix(b"MAX_THREADS="))?)? as u32)
}

impl OpenBlas {
    /// `None` if the object lacks the functions, or has no pool of its own. The OpenMP build takes its
    /// width from that runtime.
    pub fn of(object: &Object) -> Option<Self> {
        const OWN_POOL: i32 = 1;
        // SAFETY: these are the functions' published signatures.
        let getter = |address| unsafe {
            core::mem::transmute::<usize, unsafe extern "C" fn() -> i32>(address)
        };
        // SAFETY: as above.
        let setter =
            |address| unsafe { core::mem::transmute::<usize, unsafe extern "C" fn(i32)>(address) };
        // SAFETY: it only returns a constant.
        (unsafe { getter(function(object, "get_parallel")?)() } == OWN_POOL).then_some(Self {
            get: getter(function(object, "get_num_threads")?),
            set: setter(function(object, "set_num_threads")?),
            asked: Asked::NOTHING,
            follows: false,
            widest: 0,
            narrowed: None,
            given: 0,
            full_start: None,
        })
    }

    /// Call as it is loaded, with its place in the table. Returns the number of CPUs that it is to be
    /// told of, unless that is the truth. It never has more threads than the command has CPUs.
    pub fn start(
        &mut self,
        place: usize,
        blas: &Loaded,
        mode: Mode,
        limits: &Limits,
    ) -> Option<u32> {
        let theirs = chosen_width(blas.object(), limits.cpus.count());
        self.follows = theirs.is_none() && mode == Mode::Follow;
        let mut width = match theirs {
            Some(theirs) => theirs,
            None if self.follows => limits.widest(),
            None => loaded::width_for_life(mode, limits),
        };
        width.threads = width.threads.min(limits.cpus.count());
        blas.set_width(Some(width));
        let variable = width_of_faulty_release(blas.object()).filter(|_| theirs.is_none());
        if self.follows && variable.is_none() {
            width.threads = budget::reach(limits);
        }
        let start = &FULL_STARTS[place % MOST];
        self.given = width.threads as i32;
        start.full.store(0, Relaxed);
        start.next.store(self.given, Relaxed);
        start.width.store(variable.unwrap_or(0) as _, Release);
        self.full_start = variable.map(|_| start);
        (theirs.is_none() && variable.is_none()).then_some(width.threads)
    }

    /// Call after [`Self::start`], for one that had started before we came.
    pub fn adopt(&mut self) {
        self.given = self.count();
        self.full_start.inspect(|start| {
            start.full.store(self.given, Relaxed);
            start.next.store(0, Relaxed);
        });
    }

    pub fn count(&self) -> i32 {
        // SAFETY: the runtime is in the table, so it is loaded.
        unsafe { (self.get)() }
    }

    fn set_count(&self, count: i32) {
        // SAFETY: as above.
        unsafe { (self.set)(count) }
    }

    fn give(&mut self, count: i32) {
        self.set_count(count);
        self.given = count;
    }

    pub fn is_following(&self) -> bool {
        self.follows && !self.asked.stands()
    }

    /// Stops following for good if the program has set its width unseen, or can. The width that it has
    /// may then be the program's choice, so that stays too.
    fn yield_to_program(&mut self, blas: &Loaded) {
        let expected = self.narrowed.unwrap_or(self.widest);
        if self.is_following() && (unseen::can_set(blas) || self.count() != expected) {
            (self.follows, self.narrowed) = (false, None);
            self.report_asked(blas);
        }
    }

    fn report_asked(&self, blas: &Loaded) {
        blas.set_width(Some(Width { threads: self.count().max(1) as u32, reason: Reason::Asked }));
    }

    /// The most threads that it could use. Call only while its pool is running.
    pub fn reach(&mut self, blas: &Loaded) -> u32 {
        if !self.is_following() {
            return blas.width().map_or(1, |width| width.threads);
        }
        if self.widest == 0 {
            self.widest = self.count().min(self.given);
        }
        self.widest.max(1) as u32
    }

    /// Whether [`Self::follow`] would call its setter.
    pub fn would_change(&mut self, blas: &Loaded, room: u32) -> bool {
        self.is_following()
            && self.reach(blas).min(room) as i32 != self.narrowed.unwrap_or(self.widest)
    }

    /// Gives it as much of `room` as it can use. Call after [`Self::reach`].
    pub fn follow(&mut self, blas: &Loaded, room: Width) {
        self.yield_to_program(blas);
        if self.is_following() {
            let count = self.widest.min(room.threads as i32).max(1);
            if count != self.narrowed.unwrap_or(self.widest) {
                self.give(count);
            }
            self.narrowed = (count < self.widest).then_some(count);
            blas.set_width(Some(Width { threads: count as u32, ..room }));
        }
    }

    /// Puts back the width that it had, as far as the process has `cpus` for that.
    pub fn release(&mut self, blas: &Loaded, cpus: u32) {
        if self.narrowed.is_some() {
            self.yield_to_program(blas);
        }
        if self.narrowed.is_some() {
            let count = self.widest.min(cpus as i32);
            self.give(count);
            self.narrowed = (count < self.widest).then_some(count);
            blas.set_width(Some(Width { threads: count as u32, reason: Reason::Idle }));
        }
    }

    /// Call while its pool is running, before a fork ends that.
    pub fn before_fork(&mut self) {
        let is_ours = !self.asked.stands() && self.count() == self.given;
        if let Some(start) = self.full_start.filter(|_| is_ours) {
            start.next.store(self.given, Relaxed);
            start.widen();
        }
    }

    /// A worker's first call must have a fixed width too, or its results would not repeat.
    pub fn after_fork_in_child(&self, blas: &Loaded) {
        let is_fixed = blas.width().is_some_and(|width| width.reason == Reason::Fixed);
        let waits = |start: &FullStart| start.next.load(Relaxed) != 0;
        if is_fixed
            && !sys::is_sandboxed()
            && self.full_start.is_some_and(waits)
            && self.count() > self.given
        {
            self.set_count(self.given);
        }
    }

    pub fn program_got(&mut self, count: i32) {
        self.asked.got(sys::thread_pointer(), count);
    }

    /// Stands in for the setter.
    pub fn program_sets(&mut self, blas: &Loaded, mut count: i32) {
        if self.is_following() {
            self.reach(blas);
        }
        let is_running = blas.workers.load(Relaxed) > 0;
        // A narrow count of ours is one that a program could well ask for.
        let may_put_back = count >= self.widest || unseen::has_threadpoolctl();
        self.asked.set(sys::thread_pointer(), count, may_put_back);
        if self.is_following() {
            // It is putting back a width of ours, which nobody widens again unless the pool is running.
            count = if is_running { count.min(self.widest) } else { self.widest };
            self.given = count;
        }
        self.narrowed = (self.is_following() && count < self.widest).then_some(count);
        self.full_start.filter(|_| !is_running).inspect(|start| start.widen());
        self.set_count(count);
        if !self.is_following() {
            self.report_asked(blas);
        }
    }
}
