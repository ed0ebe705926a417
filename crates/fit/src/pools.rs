//! The runtimes that take their width from a variable, which their own code reads as it makes a pool.
//!
//! The library answers when such a variable is read and the user has not set it. So the width is chosen at
//! that moment, and no other program sees it. To add a runtime, add a row at the end: their places are stored.

/// One such runtime.
#[derive(Debug)]
pub struct Pool {
    /// Its name for users.
    pub name: &'static str,
    /// It must be a default only, which any count that the program asks for overrides.
    pub variable: &'static str,
    /// Its threads spin while they wait, so it makes room for other load. One that does not is narrowed only
    /// by a lasting limit, since it could never widen again.
    pub spins: bool,
    /// By itself it takes a thread for each of the machine's cores, and not for each CPU that it may use.
    pub counts_cores: bool,
    /// With one of these arguments the user has chosen, and the program would warn of the variable.
    pub flags: &'static [&'static str],
    /// Other variables by which the user can choose, and which that one would override.
    pub rivals: &'static [&'static str],
}

const fn sleeping(name: &'static str, variable: &'static str) -> Pool {
    Pool { name, variable, spins: false, counts_cores: false, flags: &[], rivals: &[] }
}

const fn spinning(name: &'static str, variable: &'static str) -> Pool {
    Pool { name, variable, spins: true, counts_cores: true, flags: &[], rivals: &[] }
}

/// The row of the one runtime here that has no variable, and is reached in another way.
pub const LIGHTGBM: usize = 0;

/// There is room for 16.
pub const POOLS: &[Pool] = &[
    spinning("LightGBM", ""),
    spinning("ONNX Runtime", "ORT_INTRA_OP_NUM_THREADS"),
    Pool { flags: &["-t", "--threads"], ..spinning("llama.cpp", "LLAMA_ARG_THREADS") },
    Pool { rivals: &["NPROC"], ..sleeping("JAX", "PJRT_NPROC") },
    sleeping("TensorFlow", "TF_NUM_INTRAOP_THREADS"),
    sleeping("OpenCV", "OPENCV_FOR_THREADS_NUM"),
    Pool {
        rivals: &["R_DATATABLE_NUM_PROCS_PERCENT"],
        ..sleeping("data.table", "R_DATATABLE_NUM_THREADS")
    },
];

const _: () = assert!(POOLS.len() <= u16::BITS as usize);
