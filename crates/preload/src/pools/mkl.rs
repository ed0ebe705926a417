//! MKL. Its own width never changes: its setter reaches calls in progress, and its sparse solvers keep
//! a width from one call to the next. Only the width of each [`dense`] call follows the load.

use fit::asked::Asked;
use fit::settings::Mode;
use fit::width_log::{Reason, Width};

use super::dense::{self, Order};
use super::loaded::{self, Loaded};
use super::unseen;
use crate::os::elf::Object;
use crate::os::environment::variable;
use crate::os::sys;
use crate::peers::budget;
use crate::peers::limits::Limits;

/// Its getter, and its setters for all threads and for the calling one.
pub const FUNCTIONS: [&str; 3] =
    ["MKL_Get_Max_Threads", "MKL_Set_Num_Threads", "MKL_Set_Num_Threads_Local"];

/// With any of these, MKL takes itself to be in an MPI job, and gives itself a part of the cores or one thread.
const OF_MPI: [&str; 6] = [
    "I_MPI_THREAD_LEVEL",
    "I_MPI_NUMBER_OF_MPI_PROCESSES_PER_NODE",
    "I_MPI_PIN_MAPPING",
    "MKL_MPI_PPN",
    "MPI_LOCALNRANKS",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
];

#[derive(Clone, Copy)]
pub struct Mkl {
    /// The addresses of the [`FUNCTIONS`].
    pub functions: [usize; 3],
    asked: Asked,
    follows: bool,
    is_rank: bool,
    /// The most threads that the process has CPUs for.
    widest: u32,
    /// Its own width, which is that of its OpenMP. It is `None` until that has started.
    lasting: Option<Width>,
    /// The count that the program has set last.
    set: i32,
}

impl Mkl {
    pub fn of(object: &Object) -> Option<Self> {
        let [get, set, local] = FUNCTIONS.map(|name| object.defines(name.as_bytes()));
        let (asked, functions) = (Asked::NOTHING, [get?, set?, local?]);
        Some(Self {
            functions,
            asked,
            follows: false,
            is_rank: false,
            widest: 1,
            lasting: None,
            set: 0,
        })
    }

    pub fn start(&mut self, mkl: &Loaded, mode: Mode, limits: &Limits) {
        let theirs = loaded::width_from(&["MKL_NUM_THREADS", "OMP_NUM_THREADS"])
            .or(loaded::width_if_bound(limits));
        let [get, _, local] = self.functions;
        self.follows = theirs.is_none()
            && mode == Mode::Follow
            && variable("MKL_DOMAIN_NUM_THREADS").is_none()
            && dense::watch(mkl.object(), get, local).is_some();
        self.is_rank = OF_MPI.iter().any(|name| variable(name).is_some());
        self.widest = budget::reach(limits);
        mkl.set_width(theirs);
    }

    /// Its OpenMP has started. Returns whether MKL is narrow for that reason alone, and so can widen.
    pub fn inherit(&mut self, mkl: &Loaded, openmp: &Loaded) -> bool {
        self.lasting = openmp.width();
        dense::note_openmp(openmp.object());
        mkl.set_width(mkl.width().or(self.lasting));
        self.is_following() && self.lasting.is_some_and(|width| width.threads < self.widest)
    }

    pub fn is_following(&self) -> bool {
        self.follows && !self.asked.stands() && self.lasting.is_some()
    }

    /// The most threads that a dense call could use. A program that may have read or set MKL's own
    /// width never gets more than that, and nor does a rank.
    pub fn reach(&self, mkl: &Loaded) -> u32 {
        match self.lasting.filter(|_| self.is_following()) {
            Some(lasting) if self.is_rank || unseen::knows_width_of_mkl() => {
                lasting.threads.min(self.widest)
            }
            Some(_) => self.widest,
            None => mkl.width().map_or(1, |width| width.threads),
        }
    }

    /// Gives the dense calls as much of `room` as they can use.
    pub fn follow(&mut self, mkl: &Loaded, room: Width) {
        let Some(lasting) = self.lasting.filter(|_| self.is_following()) else { return };
        if unseen::can_set(mkl) {
            self.follows = false;
            dense::order(None);
            return mkl.set_width(Some(lasting));
        }
        let threads = self.reach(mkl).min(room.threads);
        let order = Order { threads, may_widen: threads > lasting.threads, put_back: self.set };
        dense::order((threads != lasting.threads).then_some(order));
        mkl.set_width(Some(if threads < room.threads { lasting } else { room }));
    }

    /// Every call has MKL's own width again.
    pub fn release(&self, mkl: &Loaded) {
        dense::order(None);
        if self.is_following() {
            mkl.set_width(self.lasting);
        }
    }

    pub fn program_got(&mut self, count: i32) {
        self.asked.got(sys::thread_pointer(), count);
    }

    /// The program calls either setter. What it read was MKL's own width, which no call then exceeds.
    pub fn program_sets(&mut self, mkl: &Loaded, count: i32) {
        dense::order(None);
        self.asked.set(sys::thread_pointer(), count, true);
        self.set = count;
        let theirs = Width { threads: count as u32, reason: Reason::Asked };
        mkl.set_width(if self.is_following() || count < 1 { self.lasting } else { Some(theirs) });
    }
}
