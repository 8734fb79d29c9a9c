"""The real torch_memory_saver package, over a stand-in for PyTorch whose tensors are on `host`."""

import textwrap
from importlib.util import find_spec

import pytest

pytestmark = pytest.mark.skipif(not find_spec("torch_memory_saver"), reason="it is not installed")

TORCH = """
from types import SimpleNamespace
version = SimpleNamespace(cuda="13.0", hip=None)
cuda = SimpleNamespace(empty_cache=lambda: None, current_device=lambda: 0)
Tensor = object
"""
START = """
import pytest, streampool
from streampool import _torch

streampool.install("torch")
_torch.install = lambda: setattr(_torch, "_installed", True)
_torch.check = lambda: None
from torch_memory_saver import torch_memory_saver as saver

pool = streampool.Device("host").default_pool()

def tensor(byte):
    buffer = pool.alloc_sync(2 << 20)
    buffer.fill(byte)
    return buffer

def state(*buffers):
    def first_byte(buffer):
        try:
            return buffer.read(size=1)[0]
        except streampool.MisuseError:
            return "paused"
    return [first_byte(buffer) for buffer in buffers]
"""


@pytest.fixture
def check(python, tmp_path):
    (tmp_path / "torch.py").write_text(TORCH)
    return lambda code, **options: python(START + textwrap.dedent(code), **options)


@pytest.mark.parametrize("mode", ["preload", "torch"])
def test_regions_pause_by_tag_each_with_its_own_backup(check, mode):
    check(f"""
        saver.hook_mode = {mode!r}
        with saver.region("weights", enable_cpu_backup=True):
            weights = tensor(1)
            with saver.region("weights"):
                scratch = tensor(2)
            with saver.disable():
                exempt = tensor(3)
        with saver.region("cache"):
            cache = tensor(4)
        everything = weights, scratch, exempt, cache, tensor(5)

        saver.pause("never used")
        saver.pause("weights")
        assert state(*everything) == ["paused", "paused", 3, 4, 5]
        saver.pause()
        assert state(*everything) == ["paused", "paused", 3, "paused", 5]
        assert pool.stats().backup == weights.size
        saver.resume()
        assert state(*everything) == [1, 0, 3, 0, 5]
    """)


def test_a_trainer_that_is_one_region_from_its_start(check):
    environment = {"TMS_INIT_ENABLE": "1", "TMS_INIT_ENABLE_CPU_BACKUP": "1"}
    program = """
        weights = tensor(1)
        with saver.region("gradients"):
            gradients = tensor(2)
        library = saver._impl._binary_wrapper.cdll
        library.tms_set_interesting_region(False)
        exempt = tensor(3)
        library.tms_set_interesting_region(True)
        saver.pause()
        with saver.disable():
            meanwhile = tensor(4)
        assert state(weights, gradients, exempt, meanwhile) == ["paused", "paused", 3, 4]
        saver.resume()
        assert state(weights, gradients) == [1, 0]
    """
    check(program, env=environment)


def test_a_backup_on_the_disk_is_a_file_that_goes_at_the_resume(check, tmp_path):
    (tmp_path / "taken").touch()
    program = """
        import os
        def files():
            return open("/proc/self/maps").read().count(os.path.abspath("backups"))

        with saver.region(enable_disk_backup=True):
            weights = tensor(1)
        with saver.region(enable_cpu_backup=True):
            on_host = tensor(2)
        with pytest.raises(streampool.DriverError, match="taken"):
            saver.pause()
        assert state(weights, on_host) == [1, 2]
        saver.set_disk_backup_dir("backups")
        saver.pause()
        assert (state(weights), files()) == (["paused"], 1)
        mapping = open("/proc/self/smaps").read().split(os.path.abspath("backups"))[1].split()
        assert mapping[mapping.index("Rss:") + 1] == "0"
        if (child := os.fork()) == 0:
            os._exit(files())
        assert os.waitpid(child, 0)[1] == 0
        saver.resume()
        assert (state(weights), files(), os.listdir("backups")) == ([1], 0, [])
    """
    check(program, env={"TMS_DISK_BACKUP_DIR": "taken"})
