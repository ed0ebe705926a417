//! The requests of `shim-kmod/consolidator.h`. A test has the C compiler compare the two.

use rustix::ioctl::Opcode;
use rustix::ioctl::opcode::{read, read_write, write};

/// Declares C's structures and constants, and for the test, what C must say of each.
macro_rules! abi {
    (
        $(struct $name:ident = $c:ident { $($field:ident: $kind:ty),+ })+
        $(const $constant:ident: $unit:ty = $value:expr;)+
    ) => {
        $(
            #[repr(C)]
            #[derive(Clone, Copy, Debug, Default)]
            pub(crate) struct $name { $(pub $field: $kind),+ }
        )+
        $(pub(crate) const $constant: $unit = $value;)+

        #[cfg(test)]
        fn facts() -> Vec<String> {
            let mut facts = vec![$(format!("CONS_{} == {}", stringify!($constant), $constant)),+];
            $(
                let c = concat!("struct ", stringify!($c));
                facts.push(format!("sizeof({c}) == {}", size_of::<$name>()));
                $(
                    let (field, at) = (stringify!($field), std::mem::offset_of!($name, $field));
                    facts.push(format!("__builtin_offsetof({c}, {field}) == {at}"));
                    facts.push(format!("sizeof((({c} *)0)->{field}) == {}", size_of::<$kind>()));
                )+
            )+
            facts
        }
    };
}

const MAGIC: u8 = 0xc9;

abi! {
    struct Info = cons_info {
        version: u32, cpus: u32, tsc_khz: u32, members: u32, missed: u32, lapses: u32,
        sanitised: u32
    }
    struct Member = cons_member { group: u32, pid: i32 }
    struct Members = cons_members { group: u32, count: u32, pids: u64 }
    struct Usage = cons_usage { group: u64, run_ns: u64, switches: u64, preemptions: u64 }
    struct Switch = cons_switch {
        lease_ms: u32, nr_spared: u32, spared: u64, paused: [u64; GROUPS as usize / 64]
    }
    struct Rings = cons_rings { records: u32 }
    struct Header = cons_header { head: u64, lost: u64, unused: [u64; 6], tail: u64 }
    struct Record = cons_record { tsc: u64, base: u64, size: u32, kind: u32, group: u32, tid: i32 }
    struct Trace = cons_trace { tid: i32, source: u32, config: u64, period: u64 }
    struct Control = cons_control { tid: i32, action: u32, events: u64 }
    struct Sanitise = cons_sanitise { cpu: u32, bytes: u32 }

    const VERSION: u32 = 1;
    const GROUPS: u32 = 1024;
    const MAX_PIDS: u32 = 65536;
    const MAX_OVERWRITE: u32 = 1 << 30;
    const HEADER_BYTES: usize = 4096;
    const RECORD_IN: u32 = 1;
    const RECORD_BLOCKED: u32 = 2;
    const RECORD_PREEMPTED: u32 = 3;
    const RECORD_STORE: u32 = 4;
    const SOURCE_PEBS: u32 = 1;
    const SOURCE_FAULTS: u32 = 2;
    const SOURCE_WATCH: u32 = 3;
    const TRACE_OFF: u32 = 0;
    const TRACE_ON: u32 = 1;
    const TRACE_COUNT: u32 = 2;
    const TRACE_END: u32 = 3;
    const INFO: Opcode = read::<Info>(MAGIC, 0);
    const JOIN: Opcode = write::<Member>(MAGIC, 1);
    const LEAVE: Opcode = write::<Member>(MAGIC, 2);
    const MEMBERS: Opcode = read_write::<Members>(MAGIC, 3);
    const USAGE: Opcode = read_write::<Usage>(MAGIC, 4);
    const SWITCH: Opcode = write::<Switch>(MAGIC, 5);
    const RINGS: Opcode = write::<Rings>(MAGIC, 6);
    const TRACE: Opcode = write::<Trace>(MAGIC, 7);
    const CONTROL: Opcode = read_write::<Control>(MAGIC, 8);
    const SANITISE: Opcode = write::<Sanitise>(MAGIC, 9);
}

#[cfg(test)]
mod tests {
    use std::process::{Command, Output};

    fn compile(facts: &[String]) -> Output {
        let file = tempfile::Builder::new().suffix(".c").tempfile().unwrap();
        let checks = facts.iter().map(|fact| format!("_Static_assert({fact}, \"{fact}\");\n"));
        std::fs::write(&file, checks.collect::<String>()).unwrap();
        let header = concat!(env!("CARGO_MANIFEST_DIR"), "/../../shim-kmod/consolidator.h");
        Command::new("cc")
            .args(["-fsyntax-only", "-include", header])
            .arg(file.path())
            .output()
            .unwrap()
    }

    #[test]
    fn the_header_has_the_same_layouts_and_numbers() {
        let output = compile(&super::facts());
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        assert!(!compile(&["CONS_VERSION == 0".into()]).status.success());
    }
}
