//! What an object's imports say of how it uses OpenMP, and of how it counts CPUs.

use fit::width_log::Runtime;

use super::unseen;
use crate::os::elf::Object;
use crate::os::libc;

#[derive(Clone, Copy, Default)]
pub struct Uses {
    pub openmp: bool,
    /// It asks OpenMP for the default width, a team's size, a thread's number, and the number of CPUs.
    pub width: bool,
    pub team_size: bool,
    pub thread_number: bool,
    pub processors: bool,
    pub sets_width: bool,
    /// It can ask the C library how many CPUs there are, and which.
    pub cpu_count: bool,
    pub cpu_mask: bool,
    /// It can have a command count them.
    pub commands: bool,
    /// It can pin threads, and can ask which CPU it is on.
    pub pins: bool,
    pub own_cpu: bool,
    pub variables: bool,
}

impl Uses {
    pub fn of(object: &Object) -> Self {
        let mut uses = Self::default();
        for name in object.imports() {
            uses.openmp |=
                ["GOMP_", "__kmpc_", "omp_"].iter().any(|start| name.starts_with(start.as_bytes()));
            // Fortran's names end in an underscore.
            match name.strip_suffix(b"_").unwrap_or(name) {
                b"omp_get_max_threads" => uses.width = true,
                b"omp_set_num_threads" => uses.sets_width = true,
                b"omp_get_num_threads" => uses.team_size = true,
                b"omp_get_thread_num" => uses.thread_number = true,
                b"omp_get_num_procs" => uses.processors = true,
                b"sysconf" | b"get_nprocs" | b"get_nprocs_conf" => uses.cpu_count = true,
                b"_ZNSt6thread20hardware_concurrencyEv" => uses.cpu_count = true,
                b"popen" => uses.commands = true,
                b"getenv" | b"secure_getenv" | b"_gfortran_get_environment_variable_i4" => {
                    uses.variables = true
                }
                b"sched_getaffinity" | b"pthread_getaffinity_np" => uses.cpu_mask = true,
                b"sched_setaffinity" | b"pthread_setaffinity_np" => uses.pins = true,
                b"sched_getcpu" | b"getcpu" | b"__rseq_offset" => uses.own_cpu = true,
                _ => {}
            }
        }
        uses
    }

    /// Whether it can count CPUs, and could not be given the size of a team that the load has narrowed.
    pub fn needs_lasting_count(self) -> bool {
        self.cpu_mask || self.commands || self.cpu_count && (self.pins || self.own_cpu)
    }

    /// A library that both reads and sets OpenMP's width goes by that.
    pub fn is_trusted(self, object: &Object) -> bool {
        !object.path().is_empty() && self.width && self.sets_width
    }
}

pub fn is_part_of_torch(object: &Object) -> bool {
    ["libtorch", "libc10"].iter().any(|name| object.file().starts_with(name.as_bytes()))
}

/// OpenMP, the BLAS libraries and PyTorch count CPUs, and work with a team of any size.
pub fn is_runtime(object: &Object) -> bool {
    unseen::is_part_of_mkl(object)
        || is_part_of_torch(object)
        || Runtime::suggested_by(object.path()).is_some()
}

/// Each OpenMP has the names of its variables in it.
pub const SIGN_OF_OPENMP: &[u8] = b"OMP_WAIT_POLICY";

/// Whether an OpenMP has been linked into it.
pub fn has_own_openmp(object: &Object) -> bool {
    let is_sign = |text: &[u8]| text[0] == SIGN_OF_OPENMP[0] && text == SIGN_OF_OPENMP;
    let mut constants = object.constants(libc::segments_of(object));
    constants.any(|bytes| bytes.windows(SIGN_OF_OPENMP.len()).any(is_sign))
}

/// Whether it has the name of a file that lists the CPUs.
pub fn names_cpu_list(object: &Object) -> bool {
    let begins_name = |text: &[u8]| {
        text.starts_with(b"/proc/cpuinfo") || text.starts_with(b"/sys/devices/system/cpu")
    };
    object.constants(libc::segments_of(object)).any(|bytes| {
        bytes
            .iter()
            .enumerate()
            .any(|(at, byte)| *byte == b'/' && bytes.get(at..).is_some_and(begins_name))
    })
}
