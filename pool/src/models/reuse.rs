//! Blocks that pass between queues and threads.

use super::device::{BLOCK, Pace, Rig};
use super::{allow_favours, explore, explore_some, race};
use crate::{On, QueueOptions};

fn at_each_pace(preemptions: usize, model: fn(Pace)) {
    for pace in [Pace::Prompt, Pace::Stalled] {
        explore_some(preemptions, move || model(pace));
    }
}

/// The free may be stamped with the epoch that is closing only if the event covers its kernel.
#[test]
fn a_free_races_a_late_fence() {
    at_each_pace(2, |pace| {
        let rig = Rig::new(pace, 2);
        let [earlier, ptr] = [(); 2].map(|()| rig.take(&rig.queues[0]).unwrap());
        rig.free(&rig.queues[0], earlier);
        let work = |rig: &Rig| {
            rig.kernel(&rig.queues[0], ptr);
            rig.free(&rig.queues[0], ptr);
        };
        race(&rig, work, |rig| assert!(rig.take(&rig.queues[1]).is_some()));
        rig.take_the_rest(&rig.queues[1], 1);
    });
}

#[test]
fn a_free_races_a_synchronisation() {
    for whole_device in [false, true] {
        explore(4, move || {
            let rig = Rig::new(Pace::Stalled, 1);
            let ptr = rig.take(&rig.queues[0]).unwrap();
            let work = |rig: &Rig| {
                rig.kernel(&rig.queues[0], ptr);
                rig.free(&rig.queues[0], ptr);
            };
            race(&rig, work, move |rig| match whole_device {
                true => rig.device.synchronize().unwrap(),
                false => rig.queues[0].synchronize().unwrap(),
            });
            rig.take_the_rest(&rig.queues[1], 1);
        });
    }
}

/// With favours, the owner goes through the bucket with plain stores.
#[test]
fn a_bucket_is_taken_back_from_a_running_thread() {
    for favours in [false, true] {
        explore_some(1, move || {
            let rig = Rig::new(Pace::Stalled, 1);
            if favours {
                allow_favours();
            }
            let cycle = |rig: &Rig, queue: usize| {
                let queue = &rig.queues[queue];
                rig.take(queue).inspect(|&ptr| rig.free(queue, ptr));
            };
            (0..2).for_each(|_| cycle(&rig, 0));
            race(&rig, |rig| cycle(rig, 0), move |rig| cycle(rig, 1));
            rig.take_the_rest(&rig.queues[0], 1);
        });
    }
}

#[test]
fn another_thread_frees_while_the_owner_allocates() {
    for (freed_on, is_habit) in [(0, false), (1, false), (1, true)] {
        explore(3, move || {
            let rig = Rig::new(Pace::Stalled, 2);
            // A queue that has freed another's block before takes a shorter path.
            if is_habit {
                let ptr = rig.take(&rig.queues[0]).unwrap();
                rig.queues[1].wait(&rig.queues[0].record().unwrap()).unwrap();
                rig.free(&rig.queues[1], ptr);
            }
            let [cached, ptr] = [(); 2].map(|()| rig.take(&rig.queues[0]).unwrap());
            rig.free(&rig.queues[0], cached);
            rig.queues[1].wait(&rig.queues[0].record().unwrap()).unwrap();
            let owner = |rig: &Rig| assert!(rig.take(&rig.queues[0]).is_some());
            race(&rig, owner, move |rig| {
                rig.kernel(&rig.queues[freed_on], ptr);
                rig.free(&rig.queues[freed_on], ptr);
            });
            rig.take_the_rest(&rig.queues[0], 1);
        });
    }
}

/// The free must wait for the use, whether it finds the queue alive, gone, or its slot another's.
#[test]
fn a_slot_is_reused_while_its_declared_use_is_settled() {
    at_each_pace(3, |pace| {
        let rig = Rig::new(pace, 1);
        let (ptr, user) = (rig.take(&rig.queues[0]).unwrap(), rig.device.create_queue().unwrap());
        user.wait(&rig.queues[0].record().unwrap()).unwrap();
        rig.pool.record_use(&user, ptr).unwrap();
        rig.kernel(&user, ptr);
        let mut heir = None;
        let replace = |rig: &Rig| {
            drop(user);
            heir = rig.device.create_queue().ok();
        };
        race(&rig, replace, move |rig| rig.free(&rig.queues[0], ptr));
        rig.take_the_rest(&heir.unwrap(), 1);
    });
}

/// The heir takes its slot's cached blocks with no check, and nobody fences the destroyed queue.
#[test]
fn a_slot_is_reused_while_its_memory_is_wanted() {
    at_each_pace(1, |pace| {
        let rig = Rig::new(pace, 2);
        let owner = rig.device.create_queue().unwrap();
        let blocks = [(); 2].map(|()| rig.take(&owner).unwrap());
        blocks.into_iter().for_each(|ptr| rig.free(&owner, ptr));
        let replace = |rig: &Rig| {
            drop(owner);
            rig.take(&rig.device.create_queue().unwrap());
        };
        race(&rig, replace, |rig| _ = rig.take(&rig.queues[1]));
    });
}

/// A wait that comes after the free's event says nothing about that event.
#[test]
fn a_free_races_a_wait_on_its_own_queue() {
    explore(4, || {
        let rig = Rig::new(Pace::Stalled, 1);
        let home = rig.device.create_queue_with(QueueOptions::new().late_fences(false)).unwrap();
        let (ptr, user) = (rig.take(&home).unwrap(), &rig.queues[0]);
        user.wait(&home.record().unwrap()).unwrap();
        rig.kernel(user, ptr);
        // SAFETY: the rig keeps the queue.
        let bare = unsafe { On::bare(&rig.device, user.raw()) };
        rig.pool.record_use(bare, ptr).unwrap();
        let (used, waiter) = (bare.record().unwrap(), home.clone());
        race(&rig, |rig| rig.free(&home, ptr), move |_| waiter.wait(&used).unwrap());
        rig.take_the_rest(&rig.queues[1], 1);
    });
}

/// A bare stream's last event is recorded again for each free, until somebody has looked at it.
#[test]
fn a_bare_stream_frees_while_its_event_is_read() {
    at_each_pace(2, |pace| {
        let rig = Rig::new(pace, 2);
        // SAFETY: the rig keeps the queue.
        let bare = unsafe { On::bare(&rig.device, rig.queues[0].raw()) };
        let [earlier, ptr] = [(); 2].map(|()| rig.take_on(bare, &rig.queues[0]).unwrap());
        rig.free(bare, earlier);
        let work = |rig: &Rig| {
            rig.kernel(&rig.queues[0], ptr);
            rig.free(bare, ptr);
        };
        race(&rig, work, |rig| assert!(rig.take(&rig.queues[1]).is_some()));
        rig.take_the_rest(&rig.queues[1], 1);
    });
}

/// One thread sees work finish, and another, on its word alone, touches the memory.
#[test]
fn the_host_is_ordered_after_work_that_another_thread_saw_finish() {
    explore(2, || {
        let rig = Rig::new(Pace::Stalled, 1);
        rig.free(&rig.queues[0], rig.take(&rig.queues[0]).unwrap());
        let done = rig.queues[0].record().unwrap();
        let touch = |rig: &Rig| {
            rig.pool.alloc_raw(On::no_queue(), BLOCK).unwrap();
            rig.read_on_the_host();
        };
        race(&rig, touch, move |_| done.synchronize().unwrap());
    });
}
