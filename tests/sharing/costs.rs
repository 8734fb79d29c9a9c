//! The driver calls of one message, which carry over from the simulator to a GPU.

use streampool::internal::{GuestExport, PoolInternals, export_for_guest, open_for_guest};
use streampool::sim::{Call, Sim};
use streampool::{Buffer, Device, DevicePtr, On, Pool, Queue};

use crate::local::{process, shareable};
use crate::side::eventually;
use crate::{Cases, MIB, named};

pub const ALL: Cases<fn()> = named![
    a_warm_message_maps_nothing,
    a_cold_message_maps_each_page_once,
    a_guests_export_and_warm_open_call_no_driver,
    pending_blocks_add_nothing_to_an_open,
];

/// The number and size of the tensors in what trainers send.
const MESSAGES: [(usize, usize); 4] =
    [(170, 3 * MIB), (200, (2 << 30) / 200), (1, 64 << 10), (1, 256 * MIB)];

const MAPPING: [Call; 8] = [
    Call::Export,
    Call::Import,
    Call::Map,
    Call::Grant,
    Call::Unmap,
    Call::Release,
    Call::Reserve,
    Call::Unreserve,
];

struct Pair {
    /// First, so that it goes first.
    consumer: Queue,
    pool: Pool,
    producer: Queue,
    sim: Sim,
}

impl Pair {
    fn new() -> Self {
        let sim = Sim::new();
        let ((pool, producer), importer) = (shareable(&process(&sim, &[0])), process(&sim, &[0]));
        Self { consumer: importer.create_queue().unwrap(), pool, producer, sim }
    }

    fn importer(&self) -> &Device {
        self.consumer.device()
    }

    fn tensors(&self, (count, size): (usize, usize)) -> Vec<Buffer> {
        (0..count).map(|_| self.pool.alloc(&self.producer, size).unwrap()).collect()
    }

    fn open(&self, buffer: &mut Buffer, as_guest: bool) -> DevicePtr {
        // SAFETY: nothing touches the block, which outlasts the open.
        unsafe {
            if !as_guest {
                return self
                    .importer()
                    .open_raw(&self.consumer, &buffer.export().unwrap())
                    .unwrap();
            }
            let exported = export_for_guest(&self.pool, buffer.ptr());
            let Ok(GuestExport::Handle(bytes)) = exported else { panic!("{exported:?}") };
            open_for_guest(self.importer(), &bytes).unwrap()
        }
    }

    fn close(&self, opened: Vec<DevicePtr>, tensors: Vec<Buffer>) {
        // SAFETY: nothing touches the blocks.
        let close = |ptr| unsafe { self.importer().close_raw(On::no_queue(), ptr) };
        opened.into_iter().try_for_each(close).unwrap();
        self.importer().synchronize().unwrap();
        drop(tensors);
        eventually("all come back", || self.pool.stats().exported == 0);
    }

    /// Sends fresh tensors. Gives the calls of each sort in `MAPPING`, apart from the allocations.
    fn send(&self, message: (usize, usize), as_guest: bool) -> [u64; 8] {
        let mut tensors = self.tensors(message);
        let before = MAPPING.map(|call| self.sim.calls(call));
        let opened = tensors.iter_mut().map(|tensor| self.open(tensor, as_guest)).collect();
        self.close(opened, tensors);
        std::array::from_fn(|at| self.sim.calls(MAPPING[at]) - before[at])
    }
}

fn a_warm_message_maps_nothing() {
    for (message, as_guest) in MESSAGES.into_iter().flat_map(|it| [(it, false), (it, true)]) {
        let pair = Pair::new();
        pair.send(message, as_guest);
        for _ in 0..3 {
            assert_eq!(pair.send(message, as_guest), [0; 8], "{message:?}");
        }
        pair.pool.empty_cache().unwrap();
        assert_eq!((pair.pool.stats().reserved, pair.sim.usage().held), (0, 0));
        pair.sim.check().unwrap();
    }
}

fn a_cold_message_maps_each_page_once() {
    for message @ (count, _) in MESSAGES {
        let pair = Pair::new();
        let [exports, imports, maps, grants, unmaps, releases, reserves, _] =
            pair.send(message, true);
        let pages = pair.sim.calls(Call::Create) - pair.sim.calls(Call::Release);
        println!("{message:?}: {imports} imports, {grants} grants, {reserves} reservations");
        assert!((1..=pages).contains(&exports), "{exports} exports of {pages} pages");
        assert_eq!([imports, maps, unmaps, releases], [exports, exports, 0, 0]);
        assert!(grants <= imports.min(count as u64) && reserves <= 2, "{grants}, {reserves}");
    }
}

fn a_guests_export_and_warm_open_call_no_driver() {
    let pair = Pair::new();
    pair.send(MESSAGES[0], true);
    let mut tensors = pair.tensors(MESSAGES[0]);
    let before = pair.sim.total_calls();
    let opened = tensors.iter_mut().map(|tensor| pair.open(tensor, true)).collect();
    assert_eq!(pair.sim.total_calls(), before);
    pair.close(opened, tensors);
}

/// The exporter watches its work on a thread, so only the calls of each sort that an open needs
/// can be counted exactly.
fn pending_blocks_add_nothing_to_an_open() {
    let pair = Pair::new();
    let (mut tensors, writing) = (pair.tensors((2000, 256)), pair.sim.hold(&pair.producer));
    let calls = || [Call::Record, Call::Gate, Call::Import].map(|call| pair.sim.calls(call));
    let mut opened = vec![pair.open(&mut tensors[0], false)];
    for tensor in &mut tensors[1..] {
        let [records, gates, imports] = calls();
        opened.push(pair.open(tensor, false));
        assert_eq!(calls(), [records + 1, gates + 1, imports]);
    }
    drop(writing);
    pair.close(opened, tensors);
}
