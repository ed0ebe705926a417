//! Store tracing, from event to records, on the events that a guest has; and what builds on it.

use std::hint::black_box;
use std::sync::atomic::{AtomicU64, Ordering};

use shim::{Shim, Source, What};
use writetrace::{Region, Tracker};

use crate::machine::*;
use crate::sandbox::*;

fn stores(rings: &mut shim::Rings) -> Vec<(u64, u32)> {
    let mut found = Vec::new();
    rings.drain(|record| {
        if let What::Store { base, size } = record.what {
            found.push((base, size));
        }
    });
    found
}

#[test]
fn a_watchpoint_gives_a_record_for_each_store_while_it_is_on_and_counts_the_lost() {
    let _module = Module::load();
    let (shim, us, word) =
        (Shim::open().unwrap(), rustix::thread::gettid().as_raw_pid(), AtomicU64::new(0));
    let mut rings = shim.rings(128).unwrap();
    let write =
        |times| (0..times).for_each(|value| black_box(&word).store(value, Ordering::SeqCst));
    shim.trace(us, Source::Watch(word.as_ptr() as u64), 1).unwrap();
    for (on, recorded) in [(false, 0), (true, 20), (false, 0), (true, 20)] {
        shim.set_tracing(us, on).unwrap();
        write(20);
        assert_eq!(stores(&mut rings), vec![(word.as_ptr() as u64, 8); recorded]);
    }
    write(2000);
    let kept = stores(&mut rings).len() as u64;
    assert!(rings.lost() > 0 && kept + rings.lost() == 2000);
    assert_eq!(shim.end_trace(us).unwrap(), 2040);
    assert!(shim.trace(us, Source::Pebs, 1000).is_err(), "a guest has no PEBS");
}

#[test]
fn the_lossy_tracker_keeps_the_writes_that_it_sees_and_misses_the_rest() {
    let _module = Module::load();
    let mut region = Region::with(64 * 4096, 64, Tracker::Lossy(Source::Faults)).unwrap();
    let blank = region.checkpoint().unwrap();
    [3, 40].into_iter().for_each(|page| region.bytes_mut()[page * 4096 + 70] = 1);
    let written = region.checkpoint().unwrap();
    assert_eq!(region.stored_bytes(), 64 * 4096 + 2 * (64 + 4));
    // A second write to a page raises no fault.
    region.bytes_mut()[3 * 4096] = 2;
    region.restore(blank).unwrap();
    assert_eq!(region.bytes().iter().map(|byte| u32::from(*byte)).sum::<u32>(), 2);
    region.restore(written).unwrap();
    assert_eq!((region.bytes()[40 * 4096 + 70], region.lost()), (1, Some(0)));
}

#[test]
fn the_default_tracker_is_the_best_exact_one_of_this_kernel() {
    let mut region = Region::new(1 << 20).unwrap();
    let old = sh("uname -r").starts_with("6.1.");
    assert_eq!(region.tracker(), if old { Tracker::Mprotect } else { Tracker::Userfaultfd });
    let blank = region.checkpoint().unwrap();
    region.bytes_mut()[500_000] = 1;
    region.restore(blank).unwrap();
    assert_eq!(region.bytes()[500_000], 0);
}

#[test]
fn writes_falls_back_on_soft_dirty_bits_and_can_use_the_shim() {
    let (_module, _machine, mut sandbox) = (Module::load(), Machine::with(""), Sandbox::new());
    sandbox.binary = INSTALLED.into();
    let job = sandbox.start(
        "export MALLOC_MMAP_THRESHOLD_=65536; exec perl -e 'open F, q(>ready); print F $$; close F;
         while (1) { vec(my $s, 1 << 20, 8) = 1; undef $s }'",
    );
    sandbox.pid_in("ready");
    for (flags, source) in [("", "soft-dirty"), ("--faults", "shim")] {
        let writes =
            sandbox.json(&format!("writes --pid {job} --duration 2s --interval 200ms {flags}"));
        assert_eq!(writes["source"], source);
        assert!(writes["mappings"][0]["written_bytes"].as_u64() > Some(500_000), "{writes:#}");
    }
}
