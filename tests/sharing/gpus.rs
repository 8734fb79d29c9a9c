//! Processes that see different CUDA devices. The exporter is on the first.

use libtest_mimic::{Completion, Trial};
use streampool::{Backend, Backing, Pool};

use crate::actor::Command::*;
use crate::side::{Stage, Venue, eventually};
use crate::{Cases, MIB, named};

/// A GPU other than the first.
struct Other {
    ordinal: usize,
    is_peer: bool,
}

const ALL: Cases<fn(&Stage, &Other)> =
    named![a_handle_opens_on_peers_alone, an_import_is_open_to_its_devices_peers];

pub fn trials() -> impl Iterator<Item = Trial> {
    let trial = |backing, &(name, case): &(&str, fn(&Stage, &Other))| {
        Trial::ignorable_test(format!("cuda::{backing}::{name}"), move || {
            let others = others();
            for other in &others {
                Stage::run(Venue::Processes("cuda"), backing, |stage| case(stage, other));
            }
            Ok(match others.iter().any(|other| other.is_peer) {
                true => Completion::Completed,
                false => Completion::ignored_with("it needs two GPUs that can be peers"),
            })
        })
    };
    let backings = [Backing::Pages, Backing::Slabs].into_iter();
    backings.flat_map(move |backing| ALL.iter().map(move |case| trial(backing, case)))
}

fn others() -> Vec<Other> {
    let devices = Backend::Cuda.platform().map_or(Vec::new(), |platform| platform.devices());
    let other = |device: &streampool::Device| Other {
        ordinal: device.ordinal(),
        is_peer: Pool::builder(&devices[0]).build().unwrap().allow_peer(device).is_ok(),
    };
    devices.iter().skip(1).map(other).collect()
}

fn a_handle_opens_on_peers_alone(stage: &Stage, other: &Other) {
    let exporter = stage.side();
    for visible in [&[other.ordinal, 0][..], &[other.ordinal]] {
        let (importer, handle) = (stage.side_seeing(visible), exporter.exported(0, 5 * MIB, 1));
        if other.is_peer {
            importer.open(0, &handle);
            importer.holds(0, 1);
            importer.tell(Many(vec![Fill(0, 2), Drop(0)]));
        } else {
            importer.refuses(Open(0, handle.clone()), "could not reach as a peer");
        }
        eventually("it is closed", || !exporter.is_open(&handle));
        exporter.holds(0, 1 + u8::from(other.is_peer));
        exporter.tell(Drop(0));
        assert_eq!(exporter.trimmed().reserved, 0);
    }
}

fn an_import_is_open_to_its_devices_peers(stage: &Stage, other: &Other) {
    let (exporter, importer) = (stage.side(), stage.side());
    importer.open(0, &exporter.exported(0, 5 * MIB, 1));
    if importer.try_to(AllowPeer(other.ordinal)).is_err() {
        assert!(!other.is_peer);
    }
    // A refused peer must not fail later opens either.
    importer.open(1, &exporter.exported(1, 50 * MIB, 1));
    for name in (0..2).filter(|_| other.is_peer) {
        importer.tell(FillFrom(other.ordinal, name, 2));
        importer.holds(name, 2);
    }
}
