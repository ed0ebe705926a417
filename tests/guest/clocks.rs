//! `--turn`, while the real clock is stepped and loses its synchronisation.

use std::time::{Duration, SystemTime};

use crate::machine::*;
use crate::sandbox::*;

/// Says what a time service would: that the clock is synchronised, to within this error.
fn synchronise(error: Duration) {
    report(0, error, Duration::ZERO);
}

fn report(status: i32, error: Duration, offset: Duration) {
    // SAFETY: all zeros is a valid `timex`.
    let mut clock: libc::timex = unsafe { std::mem::zeroed() };
    clock.modes = libc::ADJ_STATUS | libc::ADJ_ESTERROR | libc::ADJ_MAXERROR;
    clock.modes |= libc::ADJ_OFFSET | libc::ADJ_NANO;
    (clock.status, clock.offset) = (status | libc::STA_PLL, offset.as_nanos() as _);
    (clock.esterror, clock.maxerror) = (error.as_micros() as _, error.as_micros() as _);
    // SAFETY: the pointer is to a whole `timex`.
    assert!(unsafe { libc::adjtimex(&mut clock) } >= 0);
}

/// Waits until the job of turn 1/2 has run in its own turns and no others, for two whole rounds.
#[track_caller]
fn see_it_keep_to_its_turn(job: u32) {
    let mut right = 0;
    until("it to keep to its turn", || {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis() as u64;
        let middle = (now / 200 + 1) * 200 + 120;
        std::thread::sleep(Duration::from_millis(middle - now));
        right = if is_paused(job) == (middle / 200 % 2 == 1) { right + 1 } else { 0 };
        right == 4
    });
}

#[test]
fn turns_follow_a_step_of_a_minute_and_end_while_the_clock_is_in_doubt() {
    let mut sandbox = Sandbox::new();
    sandbox.binary = Machine::install().into();
    synchronise(Duration::from_micros(2500));
    sandbox.daemon("auto", UNHURRIED);
    let job = sandbox.start(BUSY);
    sandbox.ok(&format!("register a --pid {job} --turn 1/2"));
    see_it_keep_to_its_turn(job);
    assert_eq!(sandbox.status()["turns"]["skew_s"], 0.005);

    // Each step is an odd number of turns.
    for step in ["+60.2", "-60.2"] {
        let before = sandbox.status()["turns"]["clock_steps"].as_u64();
        sh(&format!("date --set '{step} seconds'"));
        synchronise(Duration::from_micros(2500));
        sandbox.status_when("the step", |status| status["turns"]["clock_steps"].as_u64() > before);
        see_it_keep_to_its_turn(job);
    }

    // The kernel keeps no larger error than this.
    synchronise(Duration::from_secs(15));
    sandbox.status_when("the doubt", |status| {
        status["notes"].to_string().contains("check the time service")
    });
    see_it_run(job);
    let paused = || group(&sandbox.status(), "a")["paused_s"].clone();
    let before = paused();
    std::thread::sleep(Duration::from_secs(1));
    assert_eq!(paused(), before);
    // chrony without `rtcsync` leaves this flag set.
    report(libc::STA_UNSYNC, Duration::from_millis(1), Duration::ZERO);
    see_it_keep_to_its_turn(job);
    assert_eq!(sandbox.status()["turns"]["skew_s"], 0.002);

    // timesyncd gives an error of 0 while it slews.
    report(0, Duration::ZERO, Duration::from_millis(390));
    sandbox.status_when("the slew", |status| status["turns"]["skew_s"].as_f64() > Some(0.05));
    synchronise(Duration::from_millis(1));
}
