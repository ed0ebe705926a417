//! What the shim's hooks add to a context switch, beside perf's tracing of the same switches. It
//! runs in a guest, and checks nothing:
//!
//!     tests/guest/run bench::hooks

use std::io::{Read, Write};
use std::time::Instant;

use crate::machine::*;
use crate::sandbox::*;

const TRIPS: u32 = 5000;
const ROUNDS: usize = 15;
const CASES: [&str; 5] = [
    "No module",
    "Loaded, tasks not registered",
    "Registered",
    "Registered, with switch records",
    "`perf record -e sched:sched_switch -a`",
];

/// Microseconds for each switch between two threads on one CPU.
fn ping_pong() -> f64 {
    let [(mut ping, mut to_ping), (mut pong, mut to_pong)] =
        [0; 2].map(|_| std::io::pipe().unwrap());
    std::thread::spawn(move || {
        while ping.read_exact(&mut [0]).is_ok() {
            to_pong.write_all(&[0]).unwrap();
        }
    });
    let began = Instant::now();
    for _ in 0..TRIPS {
        to_ping.write_all(&[0]).and_then(|()| pong.read_exact(&mut [0])).unwrap();
    }
    began.elapsed().as_secs_f64() * 1e6 / f64::from(2 * TRIPS)
}

fn measure(case: usize) -> f64 {
    let (_module, mut sandbox) = ((1..=3).contains(&case).then(Module::load), Sandbox::new());
    sandbox.binary = "/bin/true".into();
    let shim = (2..=3).contains(&case).then(|| shim::Shim::open().unwrap());
    shim.iter().for_each(|shim| shim.join(0, std::process::id() as i32).unwrap());
    // Both buffers hold a whole round, so that neither is read while we time.
    let rings = shim.as_ref().filter(|_| case == 3).map(|shim| shim.rings(1 << 16).unwrap());
    if case == 4 {
        sandbox.start("exec perf record -q -m 16M -e sched:sched_switch -a -o /dev/null -- sh -c 'echo $$ >ready; exec sleep 600'");
        sandbox.pid_in("ready");
    }
    ping_pong();
    let time = ping_pong();
    assert!(rings.is_none_or(|rings| rings.lost() == 0));
    time
}

#[test]
fn hooks() {
    let mut first = rustix::thread::CpuSet::new();
    first.set(0);
    rustix::thread::sched_setaffinity(None, &first).unwrap();
    let rounds: Vec<[f64; 5]> = (0..ROUNDS).map(|_| std::array::from_fn(measure)).collect();
    let quartiles = |mut values: Vec<f64>| {
        values.sort_by(f64::total_cmp);
        let [low, median, high] = [1, 2, 3].map(|quarter| values[ROUNDS * quarter / 4]);
        format!("{median:.2} ({low:.2} to {high:.2})")
    };
    note("\n| Case | Microseconds a switch | Added |\n|---|---|---|");
    for (case, name) in CASES.iter().enumerate() {
        let each = |base: f64| {
            quartiles(rounds.iter().map(|round| round[case] - base * round[0]).collect())
        };
        note(&format!("| {name} | {} | {} |", each(0.0), each(1.0)));
    }
}
