//! Each of the rig's checks can fail a test.

use streampool_level_zero_rig::{Config, Rig, run_in_child};

use crate::user::User;

fn expect_complaint(word: &str, misuse: impl FnOnce(&Rig, User)) {
    let body = |rig: &Rig| misuse(rig, User::new());
    if let Some(report) = run_in_child(Config::default(), body) {
        let complaints = report.complaints();
        assert!(complaints.iter().any(|line| line.contains(word)), "{complaints:?}");
    }
}

#[test]
#[ignore = "needs .ci/rigs/level-zero"]
fn the_loader_reports_a_leak() {
    expect_complaint("LEAK = 1", |_, _undestroyed| {});
}

#[test]
#[ignore = "needs .ci/rigs/level-zero"]
fn the_loader_reports_a_bad_argument() {
    expect_complaint("UNSUPPORTED_SIZE) in zeMemAllocDevice", |_, user| {
        user.alloc(0).unwrap_err();
        user.destroy();
    });
}

#[test]
#[ignore = "needs .ci/rigs/level-zero"]
fn the_driver_reports_an_early_reset() {
    expect_complaint("may still signal the event", |_, user| {
        let (event, _) = user.signal(user.list(0).0);
        // SAFETY: the event is live. The test driver refuses the reset, and touches nothing.
        unsafe { user.api.zeEventHostReset(event) }.unwrap_err();
    });
}

#[test]
#[ignore = "needs .ci/rigs/level-zero"]
fn the_simulator_reports_an_overcommit() {
    expect_complaint("Overcommit", |_, user| {
        let slabs: Vec<_> = (0..8).map(|_| user.alloc(4 * crate::GIB).unwrap()).collect();
        // SAFETY: each is a whole allocation that no work has used.
        slabs.into_iter().for_each(|ptr| unsafe { user.api.zeMemFree(user.context, ptr) }.unwrap());
        user.destroy();
    });
}
