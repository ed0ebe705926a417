//! What a fitted process tells its user: its runtimes, their widths, and the reasons.

use crate::pools::POOLS;

/// The length of a stored [`Change`].
pub const WORDS: usize = 6;
const VERSION: u64 = 1;

/// A library that keeps a pool of threads. The numbers are stored, as the bits of one byte, which is full. So any
/// other library is a row of [`POOLS`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Runtime {
    /// GCC's OpenMP.
    Gomp = 0,
    /// LLVM's OpenMP, or Intel's.
    Omp = 1,
    /// OpenBLAS.
    OpenBlas = 2,
    /// Intel's Math Kernel Library.
    Mkl = 3,
    /// BLIS, which has one thread unless it is asked for more.
    Blis = 4,
    /// Open MPI, whose ranks are processes.
    OpenMpi = 5,
    /// MPICH, and the libraries that derive from it.
    Mpich = 6,
    /// PyTorch, which runs on an OpenMP.
    PyTorch = 7,
}

impl Runtime {
    /// In the order of their numbers.
    pub const ALL: [Self; 8] = {
        use Runtime::*;
        [Gomp, Omp, OpenBlas, Mkl, Blis, OpenMpi, Mpich, PyTorch]
    };

    /// The runtime that a file's name suggests. Wheels add prefixes and hashes to the usual names.
    pub fn suggested_by(path: &[u8]) -> Option<Self> {
        let file = path.rsplit(|byte| *byte == b'/').next()?;
        let has = |part: &str| file.windows(part.len()).any(|window| window == part.as_bytes());
        let names = [
            ("libgomp", Self::Gomp),
            ("libomp", Self::Omp),
            ("libiomp", Self::Omp),
            ("libblis", Self::Blis),
            ("libmkl_rt", Self::Mkl),
            ("libmkl_intel_lp", Self::Mkl),
            ("libmkl_gf_lp", Self::Mkl),
            ("blas", Self::OpenBlas),
            ("lapack", Self::OpenBlas),
        ];
        names.into_iter().find(|(part, _)| has(part)).map(|(_, runtime)| runtime)
    }

    /// Its name for users.
    pub fn name(self) -> &'static str {
        ["GNU OpenMP", "LLVM OpenMP", "OpenBLAS", "MKL", "BLIS", "Open MPI", "MPICH", "PyTorch"]
            [self as usize]
    }
}

/// Why a width is what it is. The numbers are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    /// Nothing else wants its CPUs.
    Alone = 0,
    /// A cgroup's quota is below its CPUs.
    Quota = 1,
    /// Other fitted processes are busy.
    Peers = 2,
    /// Other work is using its CPUs.
    Outside = 3,
    /// Several of its own threads are busy.
    Callers = 4,
    /// The user or the program chose it.
    Asked = 5,
    /// It is `fit --threads`.
    Fixed = 6,
    /// Its threads are bound to CPUs.
    Bound = 7,
    /// It is resting or forking, and so has its full width back.
    Idle = 8,
    /// The program may count on a thread for each CPU.
    Counted = 9,
    /// It is a job of a batch, and has a share of the CPUs.
    Share = 10,
}

impl Reason {
    const ALL: [Self; 11] = {
        use Reason::*;
        [Alone, Quota, Peers, Outside, Callers, Asked, Fixed, Bound, Idle, Counted, Share]
    };
}

/// A number of threads, and the reason for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Width {
    /// How many.
    pub threads: u32,
    /// Why.
    pub reason: Reason,
}

impl Width {
    /// As it is stored, in 16 bits. Zero stands for none.
    pub fn pack(width: Option<Self>) -> u16 {
        width.map_or(0, |width| (width.threads.min(0xfff) as u16) << 4 | width.reason as u16)
    }

    /// The reverse of [`Self::pack`].
    pub fn unpack(bits: u16) -> Option<Self> {
        let reason = *Reason::ALL.get(usize::from(bits & 15))?;
        (bits >> 4 > 0).then_some(Self { threads: u32::from(bits >> 4), reason })
    }
}

/// The whole state of a process, from a time onwards.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Change {
    /// In microseconds since boot.
    pub at: u64,
    /// The process.
    pub pid: u32,
    /// The kernel's name for it, padded with zeros.
    pub name: [u8; 16],
    /// A bit for each [`Runtime`].
    pub runtimes: u8,
    /// The width of its BLAS, or of the widest if it has several.
    pub blas: Option<Width>,
    /// The default width of its OpenMP.
    pub openmp: Option<Width>,
    /// A bit for each of the [`POOLS`] that it has.
    pub pools: u16,
    /// The width of the widest of those.
    pub other: Option<Width>,
    /// CPUs are short, so its threads give up theirs while they wait.
    pub passive: bool,
}

impl Change {
    /// The runtimes that it has loaded.
    pub fn runtimes(self) -> impl Iterator<Item = Runtime> {
        Runtime::ALL.into_iter().filter(move |runtime| self.runtimes >> *runtime as u8 & 1 == 1)
    }

    /// The names of those, and of its other pools.
    pub fn names(self) -> impl Iterator<Item = &'static str> {
        let pools = POOLS.iter().enumerate().filter(move |(row, _)| self.pools >> row & 1 == 1);
        self.runtimes().map(Runtime::name).chain(pools.map(|(_, pool)| pool.name))
    }

    /// As it is stored.
    pub fn words(self) -> [u64; WORDS] {
        let name = u128::from_le_bytes(self.name);
        let [blas, openmp] = [self.blas, self.openmp].map(|width| u64::from(Width::pack(width)));
        let state = u64::from(self.passive) << 40 | u64::from(self.runtimes) << 32;
        let widths = openmp << 16 | blas;
        let other = u64::from(Width::pack(self.other)) << 48 | u64::from(self.pools) << 32;
        [
            VERSION,
            self.at,
            other | u64::from(self.pid),
            name as u64,
            (name >> 64) as u64,
            state | widths,
        ]
    }

    /// `None` if the record is empty, or another release's.
    pub fn read([version, at, pid, low, high, state]: [u64; WORDS]) -> Option<Self> {
        (version == VERSION).then_some(Self {
            at,
            pid: pid as u32,
            name: (u128::from(high) << 64 | u128::from(low)).to_le_bytes(),
            runtimes: (state >> 32) as u8,
            blas: Width::unpack(state as u16),
            openmp: Width::unpack((state >> 16) as u16),
            pools: (pid >> 32) as u16,
            other: Width::unpack((pid >> 48) as u16),
            passive: state >> 40 & 1 == 1,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_of_version_1_keeps_its_meaning() {
        let words = [1, 99, 42, 0x52, 0, 0x0105_0401_0012];
        let change = Change::read(words).unwrap();
        assert_eq!((change.at, change.pid, &change.name[..2]), (99, 42, &b"R\0"[..]));
        assert!(change.passive && change.runtimes().eq([Runtime::Gomp, Runtime::OpenBlas]));
        assert_eq!(change.blas, Some(Width { threads: 1, reason: Reason::Peers }));
        assert_eq!(change.openmp, Some(Width { threads: 64, reason: Reason::Quota }));
        assert_eq!((change.words(), Change::read([0; WORDS])), (words, None));
    }
}
