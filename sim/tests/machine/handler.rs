//! An out-of-memory handler that has blocks to give up, as a cache of the user's would.

use std::sync::{Arc, Mutex};

use streampool_pool::{DevicePtr, On, Pool, PoolBuilder};

use crate::machine::Machine;
use crate::pools::Member;
use crate::promises::Asked;

#[derive(Clone, Default)]
pub struct Handler {
    /// No work touches these. Each handle keeps no pool open.
    spares: Arc<Mutex<Vec<(Pool, DevicePtr)>>>,
    /// Those that it has freed, and the machine has yet to hear of.
    freed: Arc<Mutex<Vec<DevicePtr>>>,
}

impl Handler {
    pub fn attach(&self, builder: PoolBuilder) -> PoolBuilder {
        let handler = self.clone();
        builder.on_out_of_memory(move |_| handler.free_one())
    }

    fn free_one(&self) -> bool {
        let Some((pool, ptr)) = self.spares.lock().unwrap().pop() else { return false };
        // SAFETY: it had no queue, and no work.
        unsafe { pool.free_idle(ptr) }.unwrap();
        self.freed.lock().unwrap().push(ptr);
        true
    }

    pub fn has_spares(&self) -> bool {
        !self.spares.lock().unwrap().is_empty()
    }
}

impl Machine<'_> {
    pub fn add_spare(&mut self, index: usize, len: usize) {
        let (id, pool) = (self.member(index), self.pool(index));
        if self.pools[id].spec.default || self.program.diverted || len == 0 {
            return;
        }
        let alloc = || Ok((pool.alloc_raw(On::no_queue(), len)?, ()));
        if let Some((ptr, ())) = self.allocating(id, Asked { len, ..Asked::default() }, alloc) {
            let Member { handler, window, .. } = &self.pools[id];
            handler.spares.lock().unwrap().push((window.clone().unwrap(), ptr));
        }
    }

    pub fn hear_of_freed_spares(&mut self, pool: usize) {
        let member = &mut self.pools[pool];
        let freed = std::mem::take(&mut *member.handler.freed.lock().unwrap());
        freed.into_iter().for_each(|ptr| member.dismiss(ptr, None, true));
    }

    pub fn free_spares(&mut self) {
        for pool in 0..self.pools.len() {
            while self.pools[pool].handler.free_one() {}
            self.hear_of_freed_spares(pool);
        }
    }
}
