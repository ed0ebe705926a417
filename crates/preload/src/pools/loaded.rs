//! The table of loaded runtimes. It is read without a lock, since a runtime starts threads while it
//! holds locks of its own, for which a holder of ours may be waiting.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicU16, AtomicU32, AtomicUsize};

use fit::settings::{MOST_CPUS, Mode};
use fit::width_log::{Reason, Runtime, Width};

use crate::os::elf::Object;
use crate::os::environment::{binds, variable};
use crate::os::libc;
use crate::peers::limits::Limits;
use crate::peers::{budget, start};

/// Any further runtimes of one process are left as they are.
pub const MOST: usize = 16;
const FREE: usize = 0;
const BEING_FILLED: usize = 1;

pub struct Loaded {
    /// An address in its code, once the rest is filled in.
    code: AtomicUsize,
    /// Its [`Object`].
    object: AtomicUsize,
    /// The start and the end of its object's code.
    range: [AtomicUsize; 2],
    runtime: AtomicU32,
    width: AtomicU16,
    /// How many threads it has. MKL's are its OpenMP's, so for MKL this is 1 once that has started.
    pub workers: AtomicU32,
    /// The address at which its threads begin, once it has started one.
    pub routine: AtomicUsize,
    /// The program cannot know its default width yet.
    pub unread: AtomicBool,
    /// We have shortened its spinning.
    pub passive: AtomicBool,
}

static TABLE: [Loaded; MOST] = [const {
    Loaded {
        code: AtomicUsize::new(FREE),
        object: AtomicUsize::new(0),
        range: [const { AtomicUsize::new(0) }; 2],
        runtime: AtomicU32::new(0),
        width: AtomicU16::new(0),
        workers: AtomicU32::new(0),
        routine: AtomicUsize::new(0),
        unread: AtomicBool::new(false),
        passive: AtomicBool::new(false),
    }
}; MOST];

impl Loaded {
    pub fn is(&self, runtime: Runtime) -> bool {
        self.runtime.load(Relaxed) == runtime as u32
    }

    pub fn runtime(&self) -> Runtime {
        Runtime::ALL[self.runtime.load(Relaxed) as usize % Runtime::ALL.len()]
    }

    pub fn is_mpi(&self) -> bool {
        self.is(Runtime::OpenMpi) || self.is(Runtime::Mpich)
    }

    /// Whether it has threads that may wait. MKL's are its OpenMP's, and PyTorch is never counted any.
    pub fn has_waiters(&self) -> bool {
        self.is_mpi() || !self.is(Runtime::Mkl) && self.workers.load(Relaxed) > 0
    }

    pub fn bit(&self) -> u8 {
        1 << self.runtime.load(Relaxed)
    }

    pub fn is_openmp(&self) -> bool {
        self.is(Runtime::Gomp) || self.is(Runtime::Omp)
    }

    pub fn object(&self) -> &'static Object {
        // SAFETY: `forget_unloaded` frees an entry when its object goes.
        unsafe { &*(self.object.load(Relaxed) as *const Object) }
    }

    pub fn width(&self) -> Option<Width> {
        Width::unpack(self.width.load(Relaxed))
    }

    pub fn set_width(&self, width: Option<Width>) {
        self.width.store(Width::pack(width), Relaxed);
    }
}

/// Each with its place in the table.
pub fn all() -> impl Iterator<Item = (usize, &'static Loaded)> {
    TABLE.iter().enumerate().filter(|(_, loaded)| loaded.code.load(Acquire) > BEING_FILLED)
}

/// The runtime at this place in the table.
pub fn get(place: usize) -> Option<&'static Loaded> {
    all().find(|(at, _)| *at == place).map(|(_, loaded)| loaded)
}

pub fn find(object: &Object) -> Option<(usize, &'static Loaded)> {
    all().find(|(_, loaded)| core::ptr::eq(loaded.object(), object))
}

/// The runtime whose code has this address.
pub fn at(address: usize) -> Option<(usize, &'static Loaded)> {
    all().find(|(_, loaded)| {
        (loaded.range[0].load(Relaxed)..loaded.range[1].load(Relaxed)).contains(&address)
    })
}

/// Adds a runtime, which has code at this address. `None` if it is there already, or cannot be.
pub fn add(object: &Object, code: usize, runtime: Runtime) -> Option<(usize, &'static Loaded)> {
    let claim = |loaded: &Loaded| {
        loaded.code.compare_exchange(FREE, BEING_FILLED, Acquire, Relaxed).is_ok()
    };
    find(object).is_none().then_some(())?;
    let (place, loaded) = TABLE.iter().enumerate().find(|(_, loaded)| claim(loaded))?;
    loaded.object.store(core::ptr::from_ref(object) as usize, Relaxed);
    loaded.runtime.store(runtime as u32, Relaxed);
    loaded.workers.store(0, Relaxed);
    loaded.passive.store(false, Relaxed);
    loaded.unread.store(false, Relaxed);
    loaded.range[0].store(object.code().start, Relaxed);
    loaded.range[1].store(object.code().end, Relaxed);
    loaded.set_width(None);
    loaded.code.store(code, Release);
    Some((place, loaded))
}

/// Call after a `dlclose`, before anything else reads the table.
pub fn forget_unloaded() {
    for (_, loaded) in all() {
        let now = libc::object_at(loaded.code.load(Relaxed)).map(core::ptr::from_ref);
        if now.is_none_or(|object| object as usize != loaded.object.load(Relaxed)) {
            loaded.code.store(FREE, Release);
        }
    }
}

/// The width for a runtime that is sized once, as it starts.
pub fn width_for_life(mode: Mode, limits: &Limits) -> Width {
    match mode {
        Mode::Threads(threads) => Width { threads, reason: Reason::Fixed },
        Mode::Follow | Mode::Steady => budget::limit(start::width(limits)),
        Mode::Calm => Width { threads: limits.cpus.count(), reason: Reason::Alone },
    }
}

/// The count that the user gives in the first of these variables that has one.
pub fn width_from(variables: &[&str]) -> Option<Width> {
    let count = variables.iter().find_map(|name| {
        let first = variable(name)?.split(|byte| *byte == b',').next()?;
        fit::kernel::number(first).filter(|count| *count > 0)
    })?;
    Some(Width { threads: count.min(MOST_CPUS.into()) as u32, reason: Reason::Asked })
}

/// The width of an OpenMP that binds its threads. Narrowed, every process would take the same first CPUs.
pub fn width_if_bound(limits: &Limits) -> Option<Width> {
    binds().then(|| Width { threads: limits.cpus.count(), reason: Reason::Bound })
}

/// How a runtime's threads are to wait.
#[derive(Clone, Copy, PartialEq)]
pub enum Waits {
    /// As the runtime likes.
    Usual,
    /// Waiting threads soon give up their CPU.
    Calm,
    /// They do so at once, since the thread that they wait for may need that very CPU.
    Squeezed,
}
