//! The driver's own thread, which watches memory for streams and calls destructors.

use std::sync::LazyLock;
use std::sync::mpsc::{self, Sender};
use std::time::Duration;

/// Returns whether it is finished.
type Job = Box<dyn FnMut() -> bool + Send>;

const PAUSE: Duration = Duration::from_micros(100);

static JOBS: LazyLock<Sender<Job>> = LazyLock::new(|| {
    let (sender, inbox) = mpsc::channel::<Job>();
    let serve = move || {
        let mut jobs = Vec::new();
        loop {
            jobs.extend(if jobs.is_empty() {
                inbox.recv().ok()
            } else {
                inbox.recv_timeout(PAUSE).ok()
            });
            jobs.retain_mut(|job| !job());
        }
    };
    std::thread::Builder::new().name("cuda-rig".into()).spawn(serve).expect("a thread starts");
    sender
});

/// Runs `then` once `ready` holds.
pub fn when(ready: impl Fn() -> bool + Send + 'static, then: impl FnOnce() + Send + 'static) {
    let mut then = Some(then);
    let job = move || then.take_if(|_| ready()).map(|then| then()).is_some();
    JOBS.send(Box::new(job)).expect("the thread never ends");
}

pub fn soon(then: impl FnOnce() + Send + 'static) {
    when(|| true, then);
}
