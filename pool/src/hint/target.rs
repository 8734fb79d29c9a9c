//! The allocation that a hint is about.

use std::ops::Range;

use crate::backend::Link;
use crate::base::{Advice, DevicePtr, Hint, MemoryKind, Result, host_page};
use crate::cache::Advised;
use crate::order::{Fence, Fences, Use};
use crate::pool::Core;
use crate::sync::Arc;

pub(crate) struct HintTarget {
    pub base: DevicePtr,
    pub kind: MemoryKind,
    /// Its pool, if it has one, and the bytes that advice on it may cover there.
    pub pool: Option<(Arc<Core>, Range<usize>)>,
}

impl HintTarget {
    /// What advice about `range` is to cover: in a pool, no page that another block may lie on.
    pub fn own_pages(&self, range: Range<usize>) -> Range<usize> {
        let Some((_, own)) = &self.pool else { return range };
        let page = host_page();
        own.start.max(range.start / page * page)..own.end.min(range.end.next_multiple_of(page))
    }

    /// Makes a pool's block wait for `done` when it is freed, and lose the advice that it got.
    pub fn note_hint(&self, link: &Arc<Link>, hint: Hint, done: Option<Fence>) -> Result<()> {
        let Some((core, _)) = &self.pool else { return Ok(()) };
        let (mut lane, id, _) = core.locate(self.base, None)?;
        let ties = lane.tie(id);
        if let Some(fence) = done {
            core.add_use(ties, Use { fence, until_free: false });
        }
        let Hint::Advice(advice) = hint else { return Ok(()) };
        let known = ties.advised.iter().position(|advised| Arc::ptr_eq(&advised.link, link));
        let index = known.unwrap_or_else(|| {
            let (link, undo, after) = (link.clone(), Advice::empty(), Fences::default());
            ties.advised.push(Advised { link, undo, after });
            ties.advised.len() - 1
        });
        let advised = &mut ties.advised[index];
        advised.undo |= advice.undoing();
        advised.after.retain(|fence| !core.timelines.is_complete(fence));
        advised.after.extend(done);
        Ok(())
    }
}
