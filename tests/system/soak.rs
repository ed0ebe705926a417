//! Forks, churn, bad clients and scrapes, all at once. `SOAK_SECONDS=600` gives the long form.

use std::collections::VecDeque;
use std::io::Write;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64Mcg;
use serde_json::json;

use crate::metrics::{exporter, get};
use crate::sandbox::*;

const MAX_PAUSE: f64 = 2.0;
const CLIENTS: usize = 200;
const TICK: Duration = Duration::from_millis(100);
const STATUS: &[u8] = b"{\"version\":1,\"request\":\"status\"}\n";
/// Always wants a CPU, and writes down the longest that it has gone without one.
const WITNESS: &str = r#"use Time::HiRes qw(clock_gettime CLOCK_MONOTONIC); $| = 1;
    while (1) { $now = clock_gettime(CLOCK_MONOTONIC); $gap = $now - ($then // $now); $then = $now;
    print $most = $gap, "\n" if $gap > $most }"#;
/// Forks 100 times a second, and makes up for its pauses.
const FORKER: &str = r#"use Time::HiRes qw(time sleep); use POSIX; $SIG{CHLD} = "IGNORE"; $| = 1; $due = time;
    while (1) { fork or sleep(0.05), _exit(0); print "."; $left = ($due += 0.01) - time; sleep $left if $left > 0 }"#;

/// By its number, a client says nothing, idles after a request, sends a byte at a time, or asks
/// without ever reading. One that is cut off connects again.
fn pester(sandbox: &Sandbox, number: usize, client: &mut Option<(UnixStream, usize)>) {
    let (stream, ticks) = client.get_or_insert_with(|| {
        let stream = UnixStream::connect(sandbox.path("runtime/socket")).unwrap();
        stream.set_nonblocking(true).unwrap();
        (stream, 0)
    });
    let bytes = match number % 4 {
        1 if *ticks == 0 => STATUS,
        2 if *ticks % 5 == 0 => b" ",
        3 if *ticks % 10 == number % 10 => STATUS,
        _ => b"",
    };
    *ticks += 1;
    if stream.write(bytes).is_err_and(|error| error.kind() != std::io::ErrorKind::WouldBlock) {
        *client = None;
    }
}

#[test]
#[ignore = "it is long; `tests/run --all` runs it"]
fn under_churn_and_bad_clients_nothing_leaks_and_no_pause_is_too_long() {
    if !has_perl_clocks() {
        return;
    }
    let _machine = own_machine();
    let seconds = std::env::var("SOAK_SECONDS").map_or(28, |seconds| seconds.parse().unwrap());
    let mut sandbox = Sandbox::new();
    // Slots would be longer than the pause limit allows, so it is the limit that ends them.
    let address = exporter(&mut sandbox, &format!("gamma = '5s'\nmax_pause = '{MAX_PAUSE}s'"));
    let daemon =
        procfs::process::Process::new(sandbox.status()["daemon_pid"].as_i64().unwrap() as i32)
            .unwrap();
    sandbox.write("witness.pl", WITNESS);
    sandbox.write("forker.pl", FORKER);
    let width = std::thread::available_parallelism().unwrap();
    let busy =
        |name| format!("for n in $(seq {width}); do perl witness.pl >gaps-{name}-$n & done; wait");
    sandbox.job("signalled", &busy("signalled"));
    sandbox.start(&format!("exec $C exec launched --weight 3 -- sh -c '{}'", busy("launched")));
    sandbox.job("forker", "exec perl forker.pl >forks");
    sandbox.copy("/bin/sleep", "passing");
    sandbox.ok("register passing --exe ./passing --each");

    let (random, began) = (&mut Pcg64Mcg::seed_from_u64(1), Instant::now());
    let mut clients: Vec<_> = (0..CLIENTS).map(|_| None).collect();
    let (mut visitors, mut readings) = (VecDeque::new(), Vec::new());
    for tick in 0..seconds * 10 {
        std::thread::sleep((began + TICK * tick).saturating_duration_since(Instant::now()));
        clients
            .iter_mut()
            .enumerate()
            .for_each(|(number, client)| pester(&sandbox, number, client));
        let garbage: Vec<u8> = (0..random.random_range(0..1000) * random.random_range(0..100))
            .map(|_| random.random())
            .collect();
        let _ = UnixStream::connect(sandbox.path("runtime/socket")).unwrap().write_all(&garbage);
        if tick % 10 == 0 {
            assert!(get(&address, "/metrics").starts_with("HTTP/1.1 200"));
            readings.push((daemon.status().unwrap().vmrss.unwrap(), daemon.fd_count().unwrap()));
        }
        if tick % 20 == 0 {
            // Most are idle, so that the busy ones have time to settle between those that are not.
            let pid = sandbox.start(if tick % 200 == 0 { BUSY } else { IDLE });
            let request = json!({"version": 1, "request": "register", "name": format!("v{tick}"), "pids": [pid]});
            assert!(sandbox.ask(&request.to_string())["ok"].is_array());
            visitors.extend([pid, sandbox.start("exec ./passing 600")]);
        }
        while visitors.len() > 4 {
            let pid = visitors.pop_front().unwrap();
            kill(pid, Signal::SIGKILL);
            sandbox.wait(pid);
        }
    }

    let gaps = stdout(&sandbox.shell("cat gaps-*").output().unwrap());
    let longest = gaps.lines().map(|gap| gap.parse::<f64>().unwrap()).fold(0.0, f64::max);
    let quarter = |number: usize| {
        let part = &readings[readings.len() * number / 4..readings.len() * (number + 1) / 4];
        (part.iter().map(|r| r.0).max().unwrap(), part.iter().map(|r| r.1).max().unwrap())
    };
    let (all, forks) = ([0, 1, 2, 3].map(quarter), sandbox.read("forks").len() as u32);
    note(&format!(
        "soak of {seconds} s: {forks} forks; longest pause {longest:.3} s; most KiB and descriptors by quarter {all:?}"
    ));
    assert!(forks > 0);
    assert!(longest > MAX_PAUSE / 4.0 && longest <= MAX_PAUSE);
    // The forks of a whole pause can be alive at once, with a descriptor each.
    assert!(all[3].0 <= all[1].0 + 1024 && all[3].1 <= all[1].1 + 200);
    drop(clients);
    until("the descriptors to be closed", || daemon.fd_count().unwrap() < 64 + width.get());
}
