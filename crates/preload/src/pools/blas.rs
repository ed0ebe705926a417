//! OpenBLAS and MKL, whose widths can change between calls, and BLIS, which is only reported.

use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;

use fit::asked::Asked;
use fit::settings::Mode;
use fit::story::{Reason, Runtime, Width};

use super::loaded::{self, Loaded};
use super::unseen;
use crate::os::elf::Object;
use crate::os::environment::variable;
use crate::os::file::Path;
use crate::peers::limits::Limits;

/// One BLAS's public getter and setter, and what has been done with them.
#[derive(Clone, Copy)]
pub struct Blas {
    pub get: unsafe extern "C" fn() -> i32,
    pub set: unsafe extern "C" fn(i32),
    asked: Asked,
    /// Its width follows the load, unless the program has asked for one.
    follows: bool,
    /// Its width before we first changed it. It is zero until that has been read.
    widest: i32,
    /// Its getter gives back exactly what was set. MKL's depends on the thread and on the cores.
    exact: bool,
    /// What we have set it to, if that is less.
    narrowed: Option<i32>,
    /// It is narrow only because its OpenMP is, and its setter has not been called.
    inherited: bool,
}

/// Wheels rename OpenBLAS's functions, so that two builds can share a process.
fn openblas_function(object: &Object, name: &str) -> Option<usize> {
    let affixes = ["", "scipy_"]
        .into_iter()
        .flat_map(|prefix| ["", "64_", "_64"].map(|suffix| (prefix, suffix)));
    let mut names = affixes
        .map(|(prefix, suffix)| Path::of(&[prefix, "openblas_", name, suffix].map(str::as_bytes)));
    names.find_map(|name| object.defines(name.bytes()))
}

impl Blas {
    /// `None` if the object lacks the functions, or is an OpenBLAS that has no pool of its own. Its
    /// OpenMP build takes its width from that runtime.
    pub fn of(object: &Object, runtime: Runtime) -> Option<Self> {
        const OWN_POOL: i32 = 1;
        // SAFETY: these are the functions' published signatures.
        let getter = |address| unsafe {
            core::mem::transmute::<usize, unsafe extern "C" fn() -> i32>(address)
        };
        // SAFETY: as above.
        let setter =
            |address| unsafe { core::mem::transmute::<usize, unsafe extern "C" fn(i32)>(address) };
        let (get, set) = match runtime {
            Runtime::Mkl => {
                (object.defines(b"MKL_Get_Max_Threads")?, object.defines(b"MKL_Set_Num_Threads")?)
            }
            // SAFETY: it only returns a constant.
            _ if unsafe { getter(openblas_function(object, "get_parallel")?)() } != OWN_POOL => {
                return None;
            }
            _ => (
                openblas_function(object, "get_num_threads")?,
                openblas_function(object, "set_num_threads")?,
            ),
        };
        Some(Self {
            get: getter(get),
            set: setter(set),
            asked: Asked::NOTHING,
            follows: false,
            widest: 0,
            exact: runtime != Runtime::Mkl,
            narrowed: None,
            inherited: false,
        })
    }

    /// For OpenBLAS as it is loaded. Returns the number of CPUs that it is to be told of, unless that
    /// is the truth. It never has more threads than CPUs.
    pub fn start_openblas(
        &mut self,
        openblas: &Loaded,
        mode: Mode,
        limits: &Limits,
    ) -> Option<u32> {
        let variables = [
            "OPENBLAS_NUM_THREADS",
            "GOTO_NUM_THREADS",
            "OMP_NUM_THREADS",
            "OPENBLAS_DEFAULT_NUM_THREADS",
        ];
        let binds = openblas.object().imports().any(|name| name == b"sched_setaffinity");
        let bound = binds.then(|| Width { threads: limits.cpus.count(), reason: Reason::Bound });
        let theirs = loaded::width_from(&variables).or(bound);
        self.follows = theirs.is_none() && mode == Mode::Follow;
        let mut width = match theirs {
            Some(theirs) => theirs,
            None if self.follows => limits.widest(),
            None => loaded::width_for_life(mode, limits),
        };
        width.threads = width.threads.min(limits.cpus.count());
        openblas.set_width(Some(width));
        theirs.is_none().then_some(width.threads)
    }

    /// For MKL, whose width is that of its OpenMP until something sets another.
    pub fn start_mkl(&mut self, mkl: &Loaded, mode: Mode, limits: &Limits) {
        let theirs = loaded::width_from(&["MKL_NUM_THREADS", "OMP_NUM_THREADS"])
            .or(loaded::width_if_bound(limits));
        self.follows = theirs.is_none()
            && mode == Mode::Follow
            && variable("MKL_DOMAIN_NUM_THREADS").is_none();
        self.widest = limits.widest().threads as i32;
        mkl.set_width(theirs);
    }

    /// MKL's OpenMP has started with this width. Returns whether MKL is narrow for that reason alone.
    pub fn inherit(&mut self, threads: u32) -> bool {
        if self.is_following() && self.narrowed.is_none() {
            self.narrowed = Some(threads as i32).filter(|count| *count < self.widest);
            self.inherited = self.narrowed.is_some();
        }
        self.inherited
    }

    /// Call with no lock held, before anything else sets it. MKL finds its own functions as they are
    /// first called, and takes the loader's lock for that. It ignores a count of zero.
    pub fn prepare(&self) {
        static DONE: AtomicBool = AtomicBool::new(false);
        if self.needs_preparing() && !DONE.load(Relaxed) {
            self.set_count(0);
            DONE.store(true, Relaxed);
        }
    }

    pub fn needs_preparing(&self) -> bool {
        !self.exact
    }

    fn count(&self) -> i32 {
        // SAFETY: the runtime is in the table, so it is loaded.
        unsafe { (self.get)() }
    }

    fn set_count(&self, count: i32) {
        // SAFETY: as above.
        unsafe { (self.set)(count) }
    }

    pub fn is_following(&self) -> bool {
        self.follows && !self.asked.stands()
    }

    /// Stops following for good if the program has set its width unseen, or can. The width that it has
    /// may then be the program's choice, so that stays too.
    fn yield_to_program(&mut self, blas: &Loaded) {
        let expected = self.narrowed.unwrap_or(self.widest);
        if self.is_following()
            && (unseen::can_set(blas) || (self.exact && self.count() != expected))
        {
            (self.follows, self.narrowed) = (false, None);
            self.report_asked(blas, expected);
        }
    }

    fn report_asked(&self, blas: &Loaded, count: i32) {
        let count = if self.exact { self.count() } else { count };
        blas.set_width(Some(Width { threads: count.max(1) as u32, reason: Reason::Asked }));
    }

    /// The most threads that it could use. Call only while its pool is running.
    pub fn reach(&mut self, blas: &Loaded) -> u32 {
        if !self.is_following() {
            return blas.width().map_or(1, |width| width.threads);
        }
        if self.widest == 0 {
            self.widest = self.count();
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
                self.set_count(count);
                self.inherited = false;
            }
            self.narrowed = (count < self.widest).then_some(count);
            blas.set_width(Some(Width { threads: count as u32, ..room }));
        }
    }

    /// Puts back the width that it had.
    pub fn release(&mut self, blas: &Loaded) {
        if self.narrowed.is_some() {
            self.yield_to_program(blas);
        }
        if !self.inherited && self.narrowed.take().is_some() {
            self.set_count(self.widest);
            blas.set_width(Some(Width { threads: self.widest as u32, reason: Reason::Idle }));
        }
    }

    /// OpenBLAS 0.3.28 can crash if it is widened after a fork, so one that could not be released stays narrow.
    pub fn forks(&mut self) {
        self.widest = self.narrowed.take_if(|_| self.exact).unwrap_or(self.widest);
    }

    pub fn program_got(&mut self, count: i32) {
        self.asked.got(count);
    }

    /// Stands in for the setter.
    pub fn program_sets(&mut self, blas: &Loaded, mut count: i32) {
        if self.is_following() {
            self.reach(blas);
        }
        self.asked.set(count);
        self.inherited = false;
        // It may be putting back a width of ours, which nobody widens again unless the pool is running.
        if self.is_following() && blas.workers.load(Relaxed) == 0 {
            count = self.widest;
        }
        self.narrowed = (self.is_following() && count < self.widest).then_some(count);
        self.set_count(count);
        if !self.is_following() {
            self.report_asked(blas, count);
        }
    }
}
