//! The end of a program that has lost a device.

use streampool_pool::On;
use streampool_pool::internal::PoolInternals;
use streampool_sim::Call;

use crate::blocks::{Block, Home, Probe};
use crate::faults::Plan;
use crate::machine::Machine;
use crate::program::MIB;

impl Machine<'_> {
    /// Frees everything and asks for it again on every queue. Each call must succeed or name the
    /// loss, nothing unfenced may be handed out, and the other device must end up empty.
    pub fn outlive_loss(mut self) {
        *self.faults.plan() = Plan { lost: true, ..Plan::default() };
        let refused = [Call::DestroyQueue, Call::DestroyEvent].map(|call| self.sim.failures(call));
        self.pins.clear();
        self.unawaited.clear();
        for Block { pool, ptr, buffer, home, .. } in std::mem::take(&mut self.blocks) {
            self.let_go(ptr);
            self.pools[pool].dismiss(ptr, None, false);
            let on = if let Home::Lane(lane) = &home { lane.on() } else { On::no_queue() };
            match (buffer, self.pools[pool].view()) {
                (Some(buffer), _) => self.faults.dispose(buffer),
                // SAFETY: the block's work is on its home, or declared.
                (None, Some(pool)) => _ = self.freeing(true, || unsafe { pool.free_raw(on, ptr) }),
                (None, None) => {}
            }
        }
        self.drop_growables();
        self.free_spares();
        (0..self.pools.len()).for_each(|id| self.end_framework(id));
        while !self.openings.is_empty() {
            self.close(0);
        }
        for (index, lane) in self.lanes.clone().iter().enumerate() {
            // An owner would first have to wait for undeclared uses, which a lost device refuses.
            for len in [256, 2 * MIB, 7 * MIB].into_iter().filter(|_| lane.owner.is_none()) {
                self.use_once(index, lane, len);
            }
            self.faults.attempt(|| lane.on().record()?.synchronize()).unwrap();
        }
        for family in std::mem::take(&mut self.families) {
            self.abandon_family(family);
        }
        for pool in self.pools.iter().filter_map(|member| member.view()) {
            self.faults.attempt(|| pool.device().synchronize()).unwrap();
            self.faults.attempt(|| pool.trim(0)).unwrap();
            pool.validate().unwrap();
        }
        let lanes = self.lanes.drain(..).chain(self.lingering.drain(..));
        lanes.for_each(|lane| lane.destroy());
        self.sim.run_all();
        self.probes.iter().for_each(Probe::verify);
        // Work on the lost device never finishes, so memory that it used stays out of use.
        let (sim, may_leak) = (self.sim.clone(), self.crossed || refused != [0, 0]);
        drop(self);
        if may_leak { sim.check() } else { sim.finish() }.unwrap();
    }
}
