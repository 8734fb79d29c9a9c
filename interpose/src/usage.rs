//! The figures that a pool of the driver's would have had.
//!
//! One counter of used bytes would make all threads share a cache line. So a free leaves its bytes
//! as a credit in its shard, and an allocation spends credit. Only one that finds none anywhere
//! raises the level. Thus `used = level - credits`, and the level is the peak.

use std::sync::Mutex;

use crate::blocks::shards;
use crate::gpu::lock;

pub(crate) struct Usage {
    /// The `CUmemoryPool`.
    pub pool: usize,
    figures: Mutex<Figures>,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Figures {
    /// The level, which is the bytes in use once the credits have been taken back.
    pub used: usize,
    pub peak_used: usize,
    pub reserved: usize,
    pub peak_reserved: usize,
}

/// One shard's, for each pool.
#[derive(Default)]
pub(crate) struct Credits(Vec<(&'static Usage, usize)>);

impl Credits {
    #[inline]
    fn position(&self, usage: &Usage) -> Option<usize> {
        self.0.iter().position(|(it, _)| std::ptr::eq(*it, usage))
    }

    #[inline]
    pub fn earn(&mut self, usage: &'static Usage, bytes: usize) {
        match self.position(usage) {
            Some(index) => self.0[index].1 += bytes,
            None => {
                self.0.retain(|&(_, credit)| credit != 0);
                self.0.push((usage, bytes));
            }
        }
    }

    /// Returns the bytes that it could not cover.
    #[inline]
    pub fn spend(&mut self, usage: &Usage, bytes: usize) -> usize {
        let Some(index) = self.position(usage) else { return bytes };
        let spent = self.0[index].1.min(bytes);
        self.0[index].1 -= spent;
        bytes - spent
    }
}

impl Usage {
    /// It is never freed, since blocks outlive their pool.
    pub fn new(pool: usize) -> &'static Self {
        Box::leak(Box::new(Self { pool, figures: Mutex::default() }))
    }

    /// Counts bytes that their own shard had no credit for.
    #[cold]
    pub fn raise(&self, mut bytes: usize) {
        let mut figures = lock(&self.figures);
        for shard in shards() {
            bytes = shard.lock().credits.spend(self, bytes);
            if bytes == 0 {
                return;
            }
        }
        figures.used += bytes;
        figures.peak_used = figures.peak_used.max(figures.used);
        figures.reserved = figures.reserved.max(figures.used);
        figures.peak_reserved = figures.peak_reserved.max(figures.reserved);
    }

    /// Lets `change` see the exact figures.
    pub fn with_figures<T>(&self, change: impl FnOnce(&mut Figures) -> T) -> T {
        let mut figures = lock(&self.figures);
        for shard in shards() {
            // What is left after spending all the credit.
            figures.used = shard.lock().credits.spend(self, figures.used);
        }
        change(&mut figures)
    }
}

impl Figures {
    pub fn trim(&mut self, keep: usize) {
        self.reserved = self.reserved.min(keep).max(self.used);
    }
}
