import gc
import weakref

import pytest
import streampool
from streampool import Device


def test_a_native_device_gives_the_same_device(device):
    assert Device.wrap(device.backend, device.native) == device
    assert device.native_context == Device(device.backend).native_context != 0
    with pytest.raises(streampool.MisuseError, match="device"):
        Device.wrap(device.backend, 99)
    with pytest.raises(streampool.SettingError, match="abacus"):
        Device.wrap("abacus", 0)


def test_a_wrapped_event_orders_a_queue(host, hold):
    held, waiting = host.create_queue(), host.create_queue()
    release = hold(held)
    theirs = held.record()
    wrapped = host.wrap_event(theirs.native, theirs)
    assert (wrapped.native, wrapped.device) == (theirs.native, host)
    waiting.wait(wrapped)
    after = waiting.record()
    assert not wrapped.is_complete()
    assert not after.is_complete()
    release()
    after.synchronize()
    assert wrapped.is_complete()


def test_a_wrapped_event_keeps_its_owner_and_leaves_the_handle(device):
    class Owner:
        pass

    event, owner = device.create_queue().record(), Owner()
    wrapped, watcher = device.wrap_event(event.native, owner), weakref.ref(owner)
    del owner
    gc.collect()
    assert watcher() is not None
    wrapped.synchronize()
    del wrapped
    assert watcher() is None
    assert event.is_complete()


def test_an_event_that_was_never_recorded_is_refused(device):
    with pytest.raises(streampool.MisuseError, match="record it first"):
        device.wrap_event(0)
