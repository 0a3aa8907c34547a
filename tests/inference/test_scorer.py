import platform
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from skinray.errors import InputError
from skinray.inference import Scorer

STORED_MODEL = Path(__file__).parents[1] / "stored" / "version-1" / "mica"

# Dependencies add warning filters when imported, so the script records only those that skinray's own code adds.
PROCESS_STATE_SCRIPT = """
import ctypes, io, sys, tempfile, warnings

callers = []
def record_caller(function):
    def wrapper(*arguments, **options):
        callers.append(sys._getframe(1).f_globals["__name__"])
        return function(*arguments, **options)
    return wrapper
warnings.filterwarnings = record_caller(warnings.filterwarnings)
warnings.simplefilter = record_caller(warnings.simplefilter)

class MallocInfo(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in ("arena", "ordblks", "smblks", "hblks", *"abcdef")]
libc = ctypes.CDLL(None)
libc.mallinfo2.restype = MallocInfo
def malloc_uses_mmap():
    before = libc.mallinfo2().hblks
    libc.malloc(2**30)
    return libc.mallinfo2().hblks > before

import skinray
from PIL import Image
from skinray.inference import Scorer

Image.new("RGB", (64, 64)).save(file := io.BytesIO(), "JPEG")
scorer = skinray.load(sys.argv[1])
scorer.predict([file.getvalue(), bytes(128) + b"DICM"])
with tempfile.TemporaryDirectory() as directory:
    scorer.edit_weight("pale network", "nevus", 1, out=directory)
assert not [name for name in callers if name.startswith("skinray")], callers
filters = list(warnings.filters)
skinray.load(sys.argv[1]).predict(file.getvalue())
assert warnings.filters == filters
assert malloc_uses_mmap()

Scorer.open(sys.argv[1])
assert not malloc_uses_mmap()
"""


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the script inspects glibc's allocator")
def test_load_leaves_the_allocator_and_warning_filters_unchanged():
    command = [sys.executable, "-c", PROCESS_STATE_SCRIPT, STORED_MODEL]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr


@pytest.mark.skipif(torch.cuda.is_available(), reason="it needs a machine without a usable GPU")
def test_scorer_open_refuses_the_cpu_if_a_gpu_is_required():
    assert Scorer.open(STORED_MODEL).device.type == "cpu"
    with pytest.raises(InputError, match="driver"):
        Scorer.open(STORED_MODEL, require_gpu=True)


def test_predict_returns_results_that_a_notebook_displays():
    results = Scorer(STORED_MODEL).predict([b"not an image"])
    assert results[0].error in results._repr_html_()
    assert results[0]._repr_html_() == results._repr_html_()
