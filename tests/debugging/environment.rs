//! Which pools the `STREAMPOOL` variable applies to.

use streampool::sim::Sim;
use streampool::{MemoryKind, Pool};

use crate::apart;

#[test]
fn the_variable_limits_device_memory_alone_and_a_builder_overrides_it() {
    let body = || {
        let sim = Sim::builder().build();
        let device = sim.platform().device(0).unwrap();
        let limit = |kind| device.default_pool(kind).unwrap().limit();
        let kinds = [MemoryKind::Device, MemoryKind::Host, MemoryKind::Shared];
        assert_eq!(kinds.map(limit), [Some(8 << 20), None, None]);
        assert_eq!(Pool::builder(&device).limit(4 << 20).build().unwrap().limit(), Some(4 << 20));
    };
    apart("limit=8MiB", body).inspect(|ended| assert_eq!(ended.said(), ""));
}
