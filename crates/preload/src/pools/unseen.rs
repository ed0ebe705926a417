//! Notices when a program has a way to set a BLAS's width without our seeing it. It could then ask for
//! the very width that the BLAS has, so that BLAS is left alone.

use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicUsize};

use fit::width_log::Runtime;

use super::loaded::Loaded;
use crate::os::elf::{self, Object};
use crate::os::libc;

static OPENBLAS: AtomicBool = AtomicBool::new(false);
static MKL: AtomicBool = AtomicBool::new(false);
static KNOWS_MKL: AtomicBool = AtomicBool::new(false);
static THREADPOOLCTL: AtomicBool = AtomicBool::new(false);
/// How many objects had ever been loaded when their imports were last read.
static CHECKED: AtomicUsize = AtomicUsize::new(0);

pub fn has(name: &[u8], part: &str) -> bool {
    name.windows(part.len()).any(|window| window.eq_ignore_ascii_case(part.as_bytes()))
}

pub fn is_part_of_mkl(object: &Object) -> bool {
    object.file().starts_with(b"libmkl_")
}

/// The program has got hold of a function of this name, and we will not see its calls. OpenBLAS's setter
/// for one thread acts on them all. A count that MKL's has set is seen at each call.
pub fn note(name: &[u8]) {
    note_seen(name);
    if has(name, "set_num_threads") {
        OPENBLAS.fetch_or(has(name, "openblas_") || has(name, "goto_"), Relaxed);
        MKL.fetch_or(has(name, "mkl_") && !has(name, "local"), Relaxed);
    }
}

/// The same, for any function at all. MKL obeys OpenMP's setter too, until its own has been called.
pub fn note_seen(name: &[u8]) {
    let is_mkls = has(name, "mkl_") && has(name, "_threads");
    KNOWS_MKL.fetch_or(is_mkls || name.starts_with(b"omp_set_num_threads"), Relaxed);
    THREADPOOLCTL.fetch_or(has(name, "openblas_get_corename"), Relaxed);
}

/// Whether the program may have read or set MKL's own width.
pub fn knows_width_of_mkl() -> bool {
    KNOWS_MKL.load(Relaxed)
}

/// Whether OpenBLAS's description has been looked up, as threadpoolctl does with each that it finds.
pub fn has_threadpoolctl() -> bool {
    THREADPOOLCTL.load(Relaxed)
}

/// Notes the setters that the program is linked to. Call it with no lock of ours held, since a program
/// can call a hook while it holds the loader's.
pub fn check_imports() {
    libc::with_objects_locked(&mut |ever_loaded| {
        if CHECKED.swap(ever_loaded, Relaxed) == ever_loaded {
            return;
        }
        let is_openmp = |object: &Object| {
            matches!(Runtime::suggested_by(object.path()), Some(Runtime::Gomp | Runtime::Omp))
        };
        let programs =
            elf::objects().filter(|object| !is_part_of_mkl(object) && !is_openmp(object));
        for name in programs.flat_map(Object::imports).filter(|name| has(name, "_threads")) {
            note(name);
            MKL.fetch_or(name.starts_with(b"omp_set_num_threads"), Relaxed);
        }
    });
}

pub fn can_set(blas: &Loaded) -> bool {
    if blas.is(Runtime::Mkl) { &MKL } else { &OPENBLAS }.load(Relaxed)
}

/// Whether MKL has loaded the layer that gives it threads.
pub fn mkl_has_threads() -> bool {
    let mut is_loaded = false;
    libc::with_objects_locked(&mut |_| {
        is_loaded =
            elf::objects().any(|object| is_part_of_mkl(object) && has(object.file(), "_thread"));
    });
    is_loaded
}
