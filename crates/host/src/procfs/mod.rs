//! Reads about processes and the machine, from procfs and sysfs. Nothing here changes anything.

pub(crate) mod files;
pub(crate) mod machine;
pub(crate) mod process;
pub(crate) mod procs;
pub(crate) mod program;
pub(crate) mod scripts;
pub(crate) mod sockets;
pub(crate) mod strain;
pub(crate) mod topology;
pub(crate) mod vms;
pub(crate) mod workers;
