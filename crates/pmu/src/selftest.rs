//! Runs small kernels of known character, and checks that the instruments respond as they must.

use std::hint::black_box;
use std::path::Path;
use std::time::{Duration, Instant};

use serde::Serialize;
use types::{CpuSet, GroupId};

use crate::counters::Counters;
use crate::description::Description;
use crate::energy::Energy;
use crate::sampler::{Sampler, SamplerError, Target};
use crate::stores::{StoreEvent, Stores};
use crate::topdown::{Analysis, Core, Focus};

const RUN: Duration = Duration::from_millis(400);
/// Larger than any last-level cache that one core can use.
const CHASED_BYTES: usize = 512 << 20;
const WRITTEN_BYTES: usize = 48 << 20;
const PAGES: usize = 4096;
const PERIOD: Duration = Duration::from_millis(2);

/// One check's outcome.
#[derive(Clone, Debug, Serialize)]
pub struct Verdict {
    /// What must hold.
    pub name: &'static str,
    /// `passed`, `failed` or `skipped`.
    pub state: &'static str,
    /// The figures, or why it was skipped.
    pub detail: String,
}

/// `outcome` is whether it held and the figures, or why it could not be checked.
fn verdict(name: &'static str, outcome: Result<(bool, String), String>) -> Verdict {
    match outcome {
        Ok((held, detail)) => {
            Verdict { name, state: if held { "passed" } else { "failed" }, detail }
        }
        Err(detail) => Verdict { name, state: "skipped", detail },
    }
}

fn repeat(mut step: impl FnMut()) {
    let began = Instant::now();
    while began.elapsed() < RUN {
        (0..10_000).for_each(|_| step());
    }
}

fn scramble(state: u64) -> u64 {
    state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407)
}

/// Independent sums, which keep the pipeline full.
fn arithmetic() {
    let mut sums = [1_u64; 64];
    repeat(|| {
        black_box(&mut sums).iter_mut().for_each(|sum| *sum = sum.wrapping_add(*sum >> 3) ^ 5)
    });
}

/// Each load needs the one before, and misses every cache.
fn chase(cells: &[u64]) {
    let mut state = 1;
    repeat(|| state = scramble(state ^ cells[(state >> 24) as usize % cells.len()]));
    black_box(state);
}

/// Calls that cannot be predicted.
fn branches() {
    let steps: [fn(u64) -> u64; 4] = black_box([|n| n + 1, |n| n ^ 3, |n| n >> 1, |n| n | 8]);
    let (mut state, mut sum) = (1, 0);
    repeat(|| {
        state = scramble(state);
        sum = steps[(state >> 62) as usize](sum);
    });
    black_box(sum);
}

fn fraction(core: &Analysis, node: &str) -> Option<f64> {
    core.topdown.iter().find(|share| share.name == node)?.fraction
}

/// Whether `high` is over `factor` times `low`.
fn exceeds(high: Option<f64>, factor: f64, low: Option<f64>) -> Result<(bool, String), String> {
    let (high, low) = high.zip(low).ok_or("its events cannot be counted here")?;
    Ok((high > factor * low, format!("{high:.3} against {low:.3}")))
}

fn counter_checks(cores: Vec<Core>, thread: u32) -> Vec<Verdict> {
    let (no_hardware, focus) = (cores.is_empty(), Focus { depth: 1, branch: None });
    let cells = vec![1_u64; if no_hardware { 0 } else { CHASED_BYTES / 8 }];
    let mut counters = match Counters::open(cores, focus, &[thread], false) {
        Ok(counters) => counters,
        Err(error) => return vec![verdict("counters count", Err(error.to_string()))],
    };
    // Each is small enough to be made of small pages.
    let blocks: Vec<Vec<u8>> = (0..PAGES).map(|_| vec![1; 4096]).collect();
    let faults = counters.take().page_faults.unwrap_or(0);
    black_box(blocks);
    let mut checks = vec![verdict(
        "new pages fault",
        Ok((faults > 0, format!("{faults} faults for {PAGES} pages"))),
    )];
    if no_hardware {
        checks
            .push(verdict("hardware counters respond", Err("this machine has no core PMU".into())));
        return checks;
    }
    let kernels: [&dyn Fn(); 3] = [&arithmetic, &|| chase(&cells), &branches];
    let [sums, loads, calls] = kernels.map(|kernel| {
        counters.take();
        kernel();
        // On a hybrid CPU, the kind of core that it mostly ran on.
        let share = |core: &Analysis| core.counted_share.unwrap_or(0.0);
        counters.take().cores.into_iter().max_by(|a, b| share(a).total_cmp(&share(b)))
    });
    let node = |core: &Option<Analysis>, name| fraction(core.as_ref()?, name);
    let misses = |core: &Option<Analysis>| core.as_ref()?.cache_misses_per_instruction;
    let tree = sums.as_ref().filter(|core| !core.proxy);
    let whole =
        tree.and_then(|core| core.topdown.iter().map(|share| share.fraction).sum::<Option<f64>>());
    let whole = whole.ok_or_else(|| "level 1 cannot be counted here".to_owned());
    let counted = node(&sums, "retiring");
    let trouble = counters.notes().cloned().collect::<Vec<_>>().join("; ");
    checks.extend([
        verdict(
            "hardware counters respond",
            Ok((counted > Some(0.0), format!("retiring {counted:.3?} {trouble}"))),
        ),
        verdict(
            "level 1 adds up to 1",
            whole.map(|sum| ((sum - 1.0).abs() < 0.1, format!("{sum:.3}"))),
        ),
        verdict(
            "sums retire more than cache misses",
            exceeds(counted, 3.0, node(&loads, "retiring")),
        ),
        verdict(
            "a pointer chase is bound by the backend",
            exceeds(node(&loads, "backend_bound"), 1.0, Some(0.4)),
        ),
        verdict("a pointer chase misses the cache", exceeds(misses(&loads), 10.0, misses(&sums))),
        verdict(
            "random calls are mispredicted",
            exceeds(node(&calls, "bad_speculation"), 2.0, node(&sums, "bad_speculation")),
        ),
    ]);
    checks
}

/// The daemon's own path: samples must come at their period, and agree with plain counting.
fn sampling_check(
    proc_root: &Path,
    cpus: &CpuSet,
    cores: &[Core],
    thread: u32,
) -> Result<(bool, String), String> {
    let failed = |error: SamplerError| error.to_string();
    let mut sampler = Sampler::open(proc_root, cpus, PERIOD, cores).map_err(failed)?;
    let mut counters = Counters::open(
        cores.to_vec(),
        Focus { depth: 1, branch: Some("retiring".into()) },
        &[thread],
        false,
    )
    .map_err(failed)?;
    let (id, pids) = (GroupId(0), vec![std::process::id()]);
    sampler.start(&[Target { id, pids, threads: vec![thread], cgroup: None }]).map_err(failed)?;
    arithmetic();
    let (taken, counts) = (sampler.finish().remove(&id).unwrap_or_default(), counters.take());
    let (samples, due) =
        (taken.profile.samples(), counts.cpu_s.unwrap_or(0.0) / PERIOD.as_secs_f64());
    let counted = counts.cores.iter().filter_map(|core| fraction(core, "retiring"));
    let agree = |sampled: f64| counted.clone().any(|counted| (sampled - counted).abs() < 0.1);
    let held = (0.75..1.25).contains(&(samples / due))
        && (cores.is_empty() || taken.retiring.is_some_and(agree));
    let by = sampler.paced_by();
    Ok((
        held,
        format!("{samples:.0} samples of {due:.0} due, by {by}; retiring {:.3?}", taken.retiring),
    ))
}

/// Samples must name the pages that were written, and mostly those.
fn store_check(stores: std::io::Result<Stores>, thread: u32) -> Result<(bool, String), String> {
    let mut stores = stores.map_err(|error| error.to_string())?;
    // The allocator takes a block of this size fresh from the kernel.
    let mut cells = vec![0_u64; WRITTEN_BYTES / 8];
    stores.follow(&[thread]).map_err(|error| error.to_string())?;
    for cell in cells.iter_mut() {
        // One store for each, which a plain loop would merge into wide ones.
        *black_box(cell) = 1;
    }
    let (range, mut inside, mut all) = (cells.as_ptr_range(), 0, 0);
    stores.drain(|address| {
        inside += u64::from((range.start as u64..range.end as u64).contains(&address));
        all += 1;
    });
    let figures = format!("{inside} of {all} samples in the written block, {} lost", stores.lost());
    // `black_box` stores to the stack, once for each cell.
    Ok((inside > 0 && inside * 5 > all, figures))
}

fn energy_check(sys_root: &Path) -> Result<(bool, String), String> {
    let mut energy = Energy::open(sys_root).map_err(|error| error.to_string())?;
    let mut watts = |work: &dyn Fn()| {
        let (_, began) = (energy.take(), Instant::now());
        work();
        energy.take().map_or(0.0, |joules| joules.0 / began.elapsed().as_secs_f64())
    };
    let idle = watts(&|| std::thread::sleep(RUN));
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    let busy = watts(&|| {
        std::thread::scope(|scope| (0..threads).for_each(|_| _ = scope.spawn(arithmetic)))
    });
    Ok((busy > 1.1 * idle && busy < 5000.0, format!("{busy:.1} W busy, {idle:.1} W idle")))
}

/// Runs every check on the calling thread, which has this id. The machine should be idle.
pub fn self_test(proc_root: &Path, sys_root: &Path, cpus: &CpuSet, thread: u32) -> Vec<Verdict> {
    let cores = Core::all(&Description::read(proc_root, sys_root));
    let mut checks = counter_checks(cores.clone(), thread);
    checks
        .push(verdict("samples keep their pace", sampling_check(proc_root, cpus, &cores, thread)));
    for (name, event, by_shim) in [
        ("faults have addresses, by perf", StoreEvent::Faults, false),
        ("faults have addresses, by the shim", StoreEvent::Faults, true),
        ("PEBS finds stores, by perf", StoreEvent::Stores, false),
        ("PEBS finds stores, by the shim", StoreEvent::Stores, true),
    ] {
        let stores = if by_shim { Stores::by_shim(event) } else { Ok(Stores::by_perf(event)) };
        checks.push(verdict(name, store_check(stores, thread)));
    }
    checks.push(verdict("work draws more power than rest", energy_check(sys_root)));
    #[cfg(target_arch = "x86_64")]
    checks.push(verdict("a KVM guest runs, on its thread's time", kvm_check()));
    checks
}

/// Contention among virtual machines is told from the time that their threads run and wait.
#[cfg(target_arch = "x86_64")]
fn kvm_check() -> Result<(bool, String), String> {
    const STEPS: u32 = 1 << 20;
    let time = || {
        let stat = procfs::process::Process::myself()?
            .task_from_tid(rustix::thread::gettid().as_raw_pid());
        stat?.schedstat().map(|stat| stat.sum_exec_runtime)
    };
    let before = time().map_err(|error| error.to_string())?;
    let counted = crate::kvm::count(STEPS).map_err(|error| error.to_string())?;
    // The kernel brings a thread's time up to date when the thread leaves its CPU.
    std::thread::sleep(PERIOD);
    let ran = time().map_err(|error| error.to_string())? - before;
    // No CPU takes ten such steps in a nanosecond.
    let held = counted == u64::from(STEPS) && ran * 10 > counted;
    Ok((held, format!("{counted} of {STEPS} steps in {} µs", ran / 1000)))
}
