//! The lock, the table and the reports, each alone.

use super::{allow_favours, explore, race, spawn};
use crate::Error;
use crate::backend::Reports;
use crate::sync::STREAK;
use crate::sync::{Arc, AtomicUsize, Lock, Ordering, Table};

/// Loom may switch threads between the read and the write, and checks that each access is ordered
/// after the one before.
fn count(lock: &Lock<(usize, AtomicUsize)>, times: usize) {
    for _ in 0..times {
        let mut guard = lock.lock();
        let seen = guard.0;
        assert_eq!(guard.1.fetch_add(1, Ordering::Relaxed), seen);
        guard.0 = seen + 1;
    }
}

fn favouring_this_thread() -> Arc<Lock<(usize, AtomicUsize)>> {
    allow_favours();
    let lock = Arc::new(Lock::default());
    count(&lock, STREAK);
    assert!(lock.lock_as_favourite().is_some());
    lock
}

#[test]
fn a_lock_with_no_favourite_excludes() {
    explore(8, || {
        let lock = Arc::new(Lock::default());
        race(&lock, |lock| count(lock, 1), |lock| count(lock, 1));
        assert_eq!(lock.lock().0, 2);
    });
}

#[test]
fn a_favourite_and_an_intruder_exclude_each_other() {
    explore(6, || {
        let lock = favouring_this_thread();
        race(&lock, |lock| count(lock, 2), |lock| count(lock, 1));
        assert_eq!(lock.lock().0, STREAK + 3);
    });
}

#[test]
fn a_favour_begins_while_another_thread_enters() {
    explore(5, || {
        allow_favours();
        let lock = Arc::new(Lock::default());
        race(&lock, |lock| count(lock, STREAK + 1), |lock| count(lock, 1));
        assert_eq!(lock.lock().0, STREAK + 2);
    });
}

/// The first favourite may be stopped on its way in, and mark its seat in the second one's time.
#[test]
fn a_favour_passes_to_another_thread_and_back() {
    explore(2, || {
        let lock = favouring_this_thread();
        race(&lock, |lock| count(lock, STREAK + 1), |lock| count(lock, STREAK + 1));
        assert_eq!(lock.lock().0, 3 * STREAK + 2);
    });
}

/// The second intruder finds no favourite, and has only the first to order it after the last one.
#[test]
fn an_intruder_hands_the_lock_on() {
    explore(1, || {
        let lock = favouring_this_thread();
        let third = lock.clone();
        let third = spawn(move || count(&third, 1));
        race(&lock, |lock| count(lock, 1), |lock| count(lock, 1));
        third.join().unwrap();
        assert_eq!(lock.lock().0, STREAK + 3);
    });
}

#[test]
fn a_table_gives_every_thread_the_same_finished_entry() {
    for index in [0, 5] {
        explore(3, move || {
            let table = Arc::new(Table::<Lock<usize>>::default());
            let visit = move |table: &Table<Lock<usize>>| {
                *table.get_or_insert(index, Lock::default).lock() += 1;
                assert_eq!(table.iter().count(), 1);
            };
            race(&table, visit, visit);
            assert_eq!(*table.get(index).unwrap().lock(), 2);
        });
    }
}

#[test]
fn each_failure_is_delivered_once() {
    explore(3, || {
        let (reports, heard) = (Arc::new(Reports::new("model")), Arc::new(AtomicUsize::new(0)));
        let counter = heard.clone();
        reports.set_handler(Arc::new(move |_| _ = counter.fetch_add(1, Ordering::Relaxed)));
        let fail = |reports: &Reports| {
            reports.keep(Error::Unsupported(String::new()));
            reports.deliver();
        };
        race(&reports, fail, fail);
        assert_eq!(heard.load(Ordering::Relaxed), 2);
    });
}
