//! Gives each call of MKL's dense routines a width of its own.
//!
//! These routines keep nothing between calls. Each is redirected through a stand-in, which sets the
//! calling thread's own width for the length of the call, as Intel's guide advises. So no other call
//! ever sees a change, whether it is in progress or comes later.

use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicU64, AtomicUsize};

use crate::os::elf::Object;
use crate::os::file::Path;
use crate::os::redirect::{self, Move};

/// Each comes in up to four precisions. None calls back into the program, or returns a complex number.
const BLAS: &str =
    "gemm symm hemm syrk herk syr2k her2k trmm trsm gemv symv hemv trmv trsv ger axpy dot";
/// Those that take a workspace accept any that is at least the documented size, at any width.
const LAPACK: &str = "gesv getrf getrs getri posv potrf potrs potri trtrs trtri sysv sytrf geqrf orgqr \
    ungqr ormqr unmqr gels gelsd gelss gesdd gesvd syev heev syevd heevd syevr heevr sygvd hegvd geev";
const BLAS_FORMS: [[&str; 2]; 3] = [["", "_"], ["", ""], ["cblas_", ""]];
const LAPACK_FORMS: [[&str; 2]; 3] = [["", "_"], ["", ""], ["LAPACKE_", ""]];
const MOST: usize = 512;

static MOVES: [Move; MOST] = [const { Move::new() }; MOST];
static GET: AtomicUsize = AtomicUsize::new(0);
static SET_LOCAL: AtomicUsize = AtomicUsize::new(0);
static IN_PARALLEL: AtomicUsize = AtomicUsize::new(0);
/// A packed [`Order`], or zero.
static ORDER: AtomicU64 = AtomicU64::new(0);

/// The width for the calls that begin from now on.
#[derive(Clone, Copy)]
pub struct Order {
    pub threads: u32,
    /// Whether that may be more than MKL would take.
    pub may_widen: bool,
    /// A thread whose own width is this has only had that put back, and has asked for nothing.
    pub put_back: i32,
}

pub fn order(order: Option<Order>) {
    let pack = |order: Order| {
        (order.put_back as u64) << 32 | u64::from(order.threads) << 1 | u64::from(order.may_widen)
    };
    ORDER.store(order.map_or(0, pack), Relaxed);
}

pub fn note_openmp(openmp: &Object) {
    IN_PARALLEL.store(openmp.defines(b"omp_in_parallel").unwrap_or(0), Relaxed);
}

/// Calls one of the three functions above, each of which takes one number or none.
fn call(function: &AtomicUsize, argument: i32) -> Option<i32> {
    // SAFETY: it is null, or such a function of a runtime that is loaded.
    unsafe {
        let function = function.load(Relaxed);
        Some(core::mem::transmute::<usize, Option<unsafe extern "C" fn(i32) -> i32>>(function)?(
            argument,
        ))
    }
}

/// Sets this thread's width, and returns the one to put back. `None` if it is left as it is.
fn begin() -> Option<i32> {
    let packed = Some(ORDER.load(Relaxed)).filter(|packed| *packed != 0)?;
    let (put_back, threads, may_widen) =
        ((packed >> 32) as i32, packed as i32 >> 1, packed & 1 == 1);
    let now = call(&GET, 0)?;
    (threads < now || threads > now && may_widen && call(&IN_PARALLEL, 0)? == 0).then_some(())?;
    let before = call(&SET_LOCAL, threads)?;
    if before == 0 || before == put_back {
        return Some(before);
    }
    call(&SET_LOCAL, before);
    None
}

/// The two registers that a routine may return a value in.
#[repr(C)]
struct Returned(usize, f64);

/// The arguments that the registers have no room for. `zheevr_` has the most, with 20.
#[repr(C)]
struct OnStack([usize; 20]);

macro_rules! wrapper {
    ($($argument:ident: $type:ty),*) => {
        /// Passes on whatever arguments a routine has. Its number is in a register that none uses.
        unsafe extern "C" fn wrapper($($argument: $type,)* number: f64) -> Returned {
            let real = MOVES[number.to_bits() as usize % MOST].from();
            let before = begin();
            // SAFETY: this is the call that the program made.
            let returned = unsafe {
                core::mem::transmute::<usize, unsafe extern "C" fn($($type),*) -> Returned>(real)($($argument),*)
            };
            before.inspect(|before| _ = call(&SET_LOCAL, *before));
            returned
        }
    };
}

wrapper!(a: usize, b: usize, c: usize, d: usize, e: usize, f: usize, rest: OnStack, u: f64, v: f64, w: f64, x: f64, y: f64, z: f64, last: f64);

const STAND_IN_BYTES: usize = 16;

/// A stand-in for each of the [`MOVES`], one after another. MKL exists only for x86-64.
#[unsafe(naked)]
extern "C" fn stand_ins() {
    #[cfg(target_arch = "x86_64")]
    core::arch::naked_asm!(
        ".set .Lnumber, 0",
        ".rept {most}",
        ".org {first} + .Lnumber * {bytes}, 0xcc",
        "mov eax, offset .Lnumber; movd xmm7, eax; jmp {wrapper}",
        ".set .Lnumber, .Lnumber + 1",
        ".endr",
        most = const MOST,
        bytes = const STAND_IN_BYTES,
        first = sym stand_ins,
        wrapper = sym wrapper,
    );
    #[cfg(target_arch = "aarch64")]
    core::arch::naked_asm!("udf #{bytes}; b {wrapper}", bytes = const STAND_IN_BYTES, wrapper = sym wrapper);
}

/// Redirects the routines of MKL's front library, whose getter and thread's own setter are given.
pub fn watch(mkl: &Object, get: usize, set_local: usize) -> Option<()> {
    order(None);
    GET.store(get, Relaxed);
    SET_LOCAL.store(set_local, Relaxed);
    let names =
        [(BLAS, BLAS_FORMS), (LAPACK, LAPACK_FORMS)].into_iter().flat_map(|(stems, forms)| {
            let routines =
                stems.split(' ').flat_map(|stem| ["s", "d", "c", "z"].map(|kind| (kind, stem)));
            routines.flat_map(move |(kind, stem)| {
                forms.into_iter().map(move |[before, after]| {
                    Path::of(&[before, kind, stem, after].map(str::as_bytes))
                })
            })
        });
    let (memory, mut count) = (redirect::Memory::open()?, 0);
    for (name, entry) in names.filter(|name| mkl.defines(name.bytes()).is_some()).zip(&MOVES) {
        memory.redefine(
            mkl,
            name.bytes(),
            entry,
            stand_ins as *const () as usize + count * STAND_IN_BYTES,
        )?;
        count += 1;
    }
    memory.rebind(mkl, MOVES.get(..count)?)
}
