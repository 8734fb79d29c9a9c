//! What the few blocks that are not plain have to be freed after.

use smallvec::SmallVec;

use crate::backend::Link;
use crate::base::Advice;
use crate::order::{Fence, Fences, Use};
use crate::sync::Arc;

/// What a free must see to, beyond its own queue.
#[derive(Clone, Default)]
pub(crate) struct Ties {
    pub uses: SmallVec<[Use; 2]>,
    /// The graph that it was allocated in.
    pub born: Option<Fence>,
    pub advised: Vec<Advised>,
    /// It has a loan, is outside the main space or has slept, so no bucket may have it.
    pub uncached: bool,
    /// The most bytes that it can have, if it is growable.
    pub capacity: Option<usize>,
}

/// What one device's queues have advised. Some flags are about that device, so only it undoes them.
#[derive(Clone)]
pub(crate) struct Advised {
    pub link: Arc<Link>,
    pub undo: Advice,
    /// A driver that applies advice in queue order has done so by these.
    pub after: Fences,
}
