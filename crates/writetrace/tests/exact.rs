//! Checkpoints against plain copies, under each exact tracker.
#![allow(clippy::unwrap_used)]

use std::io::{Read, Write};
use std::ops::Range;
use std::os::unix::process::ExitStatusExt;

use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use writetrace::{Checkpoint, Error, Region, Tracker};

const LEN: usize = 10 * 4096 + 123;

#[derive(Clone, Debug)]
enum Step {
    /// Each of three threads fills what lies in its own part.
    Write(Vec<(Range<usize>, u8)>),
    SystemCall(Range<usize>, u8),
    Checkpoint,
    Full,
    Dirty,
    Restore(Index),
    Rollback(Index),
    Prune(Index),
}

fn step() -> impl Strategy<Value = Step> {
    let size = || prop_oneof![1..20_usize, 1..9000_usize];
    let fill = || (0..LEN, size(), 0..4_u8).prop_map(|(at, n, byte)| (at..LEN.min(at + n), byte));
    prop_oneof![
        6 => prop::collection::vec(fill(), 1..5).prop_map(Step::Write),
        2 => fill().prop_map(|(bytes, byte)| Step::SystemCall(bytes, byte)),
        6 => Just(Step::Checkpoint),
        1 => Just(Step::Full),
        2 => Just(Step::Dirty),
        2 => any::<Index>().prop_map(Step::Restore),
        1 => any::<Index>().prop_map(Step::Rollback),
        1 => any::<Index>().prop_map(Step::Prune),
    ]
}

fn write_by_threads(region: &mut Region, fills: &[(Range<usize>, u8)]) {
    let (part, marker) =
        (LEN / 3 + 1, (region.tracker() == Tracker::Marks).then(|| region.marker()));
    std::thread::scope(|scope| {
        for (number, ours) in region.bytes_mut().chunks_mut(part).enumerate() {
            let (start, marker) = (number * part, &marker);
            scope.spawn(move || {
                for (bytes, byte) in fills {
                    let within = |at: usize| at.saturating_sub(start).min(ours.len());
                    let within = within(bytes.start)..within(bytes.end);
                    ours[within].fill(*byte);
                    marker.iter().for_each(|marker| marker.mark(bytes.clone()));
                }
            });
        }
    });
}

fn read_into(buffer: &mut [u8], byte: u8) -> std::io::Result<()> {
    let (mut reader, mut writer) = std::io::pipe().unwrap();
    writer.write_all(&vec![byte; buffer.len()]).unwrap();
    reader.read_exact(buffer)
}

fn play(tracker: Tracker, chunk: usize, steps: Vec<Step>) {
    let (mut region, mut plain) = (Region::with(LEN, chunk, tracker).unwrap(), vec![0; LEN]);
    let mut kept: Vec<(Checkpoint, Vec<u8>)> = Vec::new();
    for step in steps {
        match step {
            Step::Write(fills) => {
                write_by_threads(&mut region, &fills);
                fills.into_iter().for_each(|(bytes, byte)| plain[bytes].fill(byte));
            }
            Step::SystemCall(bytes, byte) => {
                plain[bytes.clone()].fill(byte);
                let buffer = match tracker {
                    Tracker::Userfaultfd => &mut region.bytes_mut()[bytes],
                    _ => region.edit(bytes),
                };
                read_into(buffer, byte).unwrap();
            }
            Step::Checkpoint => kept.push((region.checkpoint().unwrap(), plain.clone())),
            Step::Full => kept.push((region.full_checkpoint().unwrap(), plain.clone())),
            _ if kept.is_empty() => {}
            Step::Dirty => {
                let mut copy = kept.last().unwrap().1.clone();
                let dirty = region.dirty().unwrap();
                dirty.for_each(|bytes| copy[bytes.clone()].copy_from_slice(&plain[bytes]));
                assert!(copy == plain);
            }
            Step::Restore(which) => {
                region.restore(which.get(&kept).0).unwrap();
                plain.clone_from(&which.get(&kept).1);
            }
            Step::Rollback(which) => {
                kept.truncate(which.index(kept.len()) + 1);
                region.rollback(kept.last().unwrap().0).unwrap();
                plain.clone_from(&kept.last().unwrap().1);
            }
            Step::Prune(which) => {
                kept.drain(..which.index(kept.len()));
                region.prune(kept[0].0).unwrap();
            }
        }
        assert!(region.bytes() == plain && region.kept().eq(kept.iter().map(|(id, _)| *id)));
    }
    for (id, copy) in kept {
        region.restore(id).unwrap();
        assert!(region.bytes() == copy);
    }
}

fn trackers() -> Vec<Tracker> {
    let works = |tracker: &Tracker| {
        let made = Region::with(1, 8, *tracker);
        assert!(made.is_ok() || *tracker == Tracker::Userfaultfd);
        made.inspect_err(|error| skips::skip(error)).is_ok()
    };
    [Tracker::Userfaultfd, Tracker::Mprotect, Tracker::Marks].into_iter().filter(works).collect()
}

#[test]
fn random_writes_checkpoints_and_restores_match_plain_copies() {
    for tracker in trackers() {
        let (rng_seed, failure_persistence) = (RngSeed::Fixed(7), None);
        let config = Config { cases: 150, rng_seed, failure_persistence, ..Config::default() };
        let case =
            (prop::sample::select(&[8, 256, 4096][..]), prop::collection::vec(step(), 1..60));
        let outcome = TestRunner::new(config).run(&case, |(chunk, steps)| {
            play(tracker, chunk, steps);
            Ok(())
        });
        assert!(outcome.is_ok(), "{tracker:?}: {outcome:?}");
    }
}

#[test]
fn a_checkpoint_keeps_the_changed_chunks_and_not_their_pages() {
    for tracker in trackers() {
        // More separate pages than one scan reports.
        let mut region = Region::with(8 << 20, 64, tracker).unwrap();
        let first = region.checkpoint().unwrap();
        (0..1000).for_each(|page| region.edit(page * 8192..page * 8192 + 4096)[100] = 1);
        assert_eq!(region.dirty().unwrap().count(), 1000 * 4096 / 64);
        let second = region.checkpoint().unwrap();
        assert_eq!(region.stored_bytes(), (8 << 20) + 1000 * (64 + 4));
        region.prune(second).unwrap();
        assert_eq!(region.stored_bytes(), 8 << 20);
        assert!(matches!(region.restore(first), Err(Error::NotKept)));
    }
}

#[test]
fn every_other_page_of_a_large_region_is_tracked_past_the_limit_on_mappings() {
    let mut region = Region::with(300 << 20, 4096, Tracker::Mprotect).unwrap();
    let blank = region.checkpoint().unwrap();
    region.bytes_mut().chunks_mut(8192).for_each(|pages| pages[0] = 1);
    region.checkpoint().unwrap();
    assert_eq!(region.stored_bytes(), (300 << 20) + (300 << 7) * (4096 + 4));
    assert!(region.kept().next() == Some(blank));
}

#[test]
fn an_unannounced_system_call_is_refused_under_mprotect() {
    let mut region = Region::with(LEN, 64, Tracker::Mprotect).unwrap();
    let refusal = read_into(&mut region.bytes_mut()[..10], 1).unwrap_err();
    assert_eq!((refusal.raw_os_error(), region.bytes()[0]), (Some(libc::EFAULT), 0));
}

#[test]
fn a_thread_that_blocks_every_signal_can_edit_and_restore() {
    nix::sys::signal::SigSet::all().thread_block().unwrap();
    let mut region = Region::with(LEN, 64, Tracker::Mprotect).unwrap();
    let blank = region.checkpoint().unwrap();
    region.edit(0..1)[0] = 1;
    region.restore(blank).unwrap();
    assert_eq!(region.bytes()[0], 0);
}

#[test]
fn bad_sizes_and_another_regions_checkpoint_are_refused() {
    for (len, chunk) in
        [(0, 64), (4096, 0), (4096, 100), (4096, 1 << 20), (usize::MAX, 64), (1 << 40, 8)]
    {
        assert!(matches!(Region::with(len, chunk, Tracker::Auto), Err(Error::Size(..))));
    }
    let [mut one, mut other] = [0; 2].map(|_| Region::new(LEN).unwrap());
    one.checkpoint().unwrap();
    assert!(matches!(one.restore(other.checkpoint().unwrap()), Err(Error::NotKept)));
}

/// Runs `child` in a fork, which must not allocate.
fn in_a_child(child: impl FnOnce() -> bool) -> std::process::ExitStatus {
    let mut status = 0;
    // SAFETY: the child makes only system calls, and ends without unwinding.
    unsafe {
        match libc::fork() {
            0 => libc::_exit(i32::from(!child())),
            pid => libc::waitpid(pid, &mut status, 0),
        }
    };
    ExitStatusExt::from_raw(status)
}

#[test]
fn a_forked_child_is_refused_and_its_parent_loses_no_write() {
    let mut region = Region::new(LEN).unwrap();
    let blank = region.checkpoint().unwrap();
    region.bytes_mut()[0] = 1;
    assert!(in_a_child(|| matches!(region.checkpoint(), Err(Error::Forked))).success());
    region.restore(blank).unwrap();
    assert_eq!(region.bytes()[0], 0);
}

#[test]
fn a_fault_outside_every_region_still_ends_the_process() {
    let _region = Region::with(LEN, 64, Tracker::Mprotect).unwrap();
    let ended = in_a_child(|| {
        // SAFETY: the child is meant to die of this, and to leave no core.
        unsafe {
            libc::prctl(libc::PR_SET_DUMPABLE, 0);
            std::ptr::dangling_mut::<u8>().write_volatile(1);
        }
        true
    });
    assert_eq!(ended.signal(), Some(libc::SIGSEGV));
}
