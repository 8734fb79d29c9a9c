//! Failing the library's driver calls, and making sure that each failure is heard of.

use std::sync::{Arc, Mutex, MutexGuard};

use streampool_pool::backend::DriverErrorKind;
use streampool_pool::{Error, Platform, Result};
use streampool_sim::{Call, Fault, Sim};

use crate::program::Blow;

/// Only the library's calls fail, never those that the machine makes behind its back.
pub struct Faults {
    pub sim: Sim,
    plan: Mutex<Plan>,
    /// Failures that had no caller.
    reported: Arc<Mutex<Vec<String>>>,
    /// The library has a thread of its own, whose failures are reported later.
    background: bool,
}

#[derive(Clone, Copy, Default)]
pub struct Plan {
    /// How many calls still succeed, and how the next one fails.
    pub armed: Option<(u64, Blow)>,
    pub percent: u8,
    /// Whether the operation in progress can cope with a lost device.
    pub may_lose: bool,
    pub lost: bool,
}

impl Faults {
    pub fn new(sim: &Sim, platform: &Platform, background: bool) -> Self {
        let reported = Arc::<Mutex<Vec<_>>>::default();
        let sink = reported.clone();
        platform.on_error(move |error| sink.lock().unwrap().push(error.to_string()));
        Self { sim: sim.clone(), plan: Mutex::default(), reported, background }
    }

    pub fn plan(&self) -> MutexGuard<'_, Plan> {
        self.plan.lock().unwrap()
    }

    pub fn is_lost(&self) -> bool {
        self.plan().lost
    }

    pub fn reports(&self) -> usize {
        self.reported.lock().unwrap().len()
    }

    pub fn check(&self) {
        if self.sim.failed_calls() == 0 {
            assert_eq!(*self.reported.lock().unwrap(), [""; 0], "a failure with no cause");
        }
    }

    /// Calls the library once. A failure that a fault explains is `Ok(None)`.
    #[track_caller]
    pub fn attempt<T>(&self, call: impl FnOnce() -> Result<T>) -> Result<Option<T>> {
        let plan = *self.plan();
        self.under(plan, call)
    }

    /// Calls the library until it succeeds, which it must unless a fault strikes.
    #[track_caller]
    pub fn insist<T>(&self, mut call: impl FnMut() -> Result<T>) -> T {
        let mut plan = Plan { may_lose: false, ..*self.plan() };
        loop {
            match self.under(plan, &mut call) {
                Ok(Some(value)) => return value,
                Ok(None) => (plan.armed, plan.percent) = (None, plan.percent / 2),
                Err(error) => panic!("{error}"),
            }
        }
    }

    #[track_caller]
    pub fn dispose<T>(&self, value: T) {
        let mut value = Some(value);
        self.insist(|| {
            value = None;
            Ok(())
        });
    }

    #[track_caller]
    fn under<T>(&self, plan: Plan, call: impl FnOnce() -> Result<T>) -> Result<Option<T>> {
        let sim = &self.sim;
        let armed = plan.armed.filter(|&(_, blow)| blow != Blow::Loss || plan.may_lose);
        if armed.is_none() && plan.percent == 0 && !plan.lost {
            // The violation, if there is one, says more than the error.
            return call().map(Some).inspect_err(|_| sim.check().unwrap());
        }
        let blow = armed.map(|(_, blow)| blow);
        // Exhaustion has answers other than an error, and a familiar stream is asked about twice.
        let owed = || {
            let excused = match blow {
                Some(Blow::Exhaustion) => Call::ALL,
                Some(_) => &[Call::IdentifyQueue, Call::CaptureId],
                None => &[Call::IdentifyQueue, Call::CaptureId, Call::Alloc, Call::Create],
            };
            sim.failed_calls() - excused.iter().map(|&call| sim.failures(call)).sum::<u64>()
        };
        let (calls, failed, reports) = (sim.total_calls(), sim.failed_calls(), self.reports());
        let owed_before = if self.background { 0 } else { owed() };
        sim.inject(match armed {
            Some((nth, Blow::Error)) => Fault::nth(nth).kind(DriverErrorKind::Other),
            Some((nth, Blow::Exhaustion)) => Fault::nth(nth).kind(DriverErrorKind::OutOfMemory),
            Some((nth, Blow::Loss)) => Fault::nth(nth).kind(DriverErrorKind::DeviceLost),
            None => Fault::random(f64::from(plan.percent) / 100.0),
        });
        let result = call();
        sim.clear_faults();
        sim.check().unwrap();

        let struck = sim.failed_calls() > failed;
        let lost = plan.lost || struck && blow == Some(Blow::Loss);
        self.plan().lost = lost;
        if let Some((nth, blow)) = armed {
            let left = nth.saturating_sub(sim.total_calls() - calls);
            self.plan().armed = (!struck).then_some((left, blow));
        }
        if !self.background {
            let returned = matches!(result, Err(Error::Driver(_)));
            let heard = (self.reports() - reports) as u64 + u64::from(returned);
            let owed = (owed() - owed_before).min(if lost { 1 } else { u64::MAX });
            let error = result.as_ref().err();
            assert!(heard >= owed, "{owed} calls failed, and {heard} were heard of: {error:?}");
        }
        match result {
            Err(Error::Driver(_) | Error::OutOfMemory(_)) if struck => Ok(None),
            other => other.map(Some),
        }
    }
}
