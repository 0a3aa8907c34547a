import os
import signal
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from skinray import images
from tests.support.images import encode_image, make_image

JPEG = encode_image(make_image(0))
FAULT_MARKER = b"fault"
# Runs `fault` in the decoder process for a file that ends in FAULT_MARKER.
FAULT_TEMPLATE = """
import os, pathlib, signal
from PIL import Image

def open_with_fault(file, *args, open_image=Image.open, **kwargs):
    if file.getvalue().endswith({marker!r}):
        {fault}
    return open_image(file, *args, **kwargs)

Image.open = open_with_fault
"""

SetStartupCode = Callable[[str], None]


@pytest.fixture
def set_startup_code(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> SetStartupCode:
    """Return a function that sets the code which each new decoder process runs first."""
    monkeypatch.syspath_prepend(tmp_path)
    return (tmp_path / "sitecustomize.py").write_text


@pytest.fixture
def pool() -> Iterator[images.DecoderPool]:
    with closing(images.DecoderPool(1, 32)) as pool:
        yield pool


@pytest.mark.parametrize("signal_name", ["SIGSEGV", "SIGPROF"], ids=["crash", "CPU timeout"])
def test_decoder_pool_raises_a_permanent_error_for_a_crashing_file(pool, set_startup_code, signal_name):
    set_startup_code(FAULT_TEMPLATE.format(marker=FAULT_MARKER, fault=f"signal.raise_signal(signal.{signal_name})"))
    with pytest.raises(images.ImageError, match="crashed the decoder") as raised:
        pool.decode(JPEG + FAULT_MARKER)
    assert not isinstance(raised.value, images.TransientDecodeError)
    with pytest.raises(images.NotAnImageError):
        pool.decode(b"")
    np.testing.assert_array_equal(pool.decode(JPEG).pixels, images.decode_image(JPEG, 32).pixels)


@pytest.mark.parametrize("fault", ["signal.raise_signal(signal.SIGKILL)", "raise MemoryError"])
def test_decoder_pool_raises_a_transient_error_when_out_of_memory(pool, set_startup_code, fault):
    set_startup_code(FAULT_TEMPLATE.format(marker=FAULT_MARKER, fault=fault))
    with pytest.raises(images.DecoderKilledError, match="memory"):
        pool.decode(JPEG + FAULT_MARKER)
    assert pool.decode(JPEG).width == 96


def test_decoder_pool_retries_a_file_whose_decoder_was_killed(pool, set_startup_code, tmp_path):
    tokens = tmp_path / "kills"
    tokens.mkdir()
    for name in ("first", "second"):
        (tokens / name).touch()
    fault = f"for token in pathlib.Path({str(tokens)!r}).iterdir(): token.unlink(); signal.raise_signal(signal.SIGKILL)"
    set_startup_code(FAULT_TEMPLATE.format(marker=FAULT_MARKER, fault=fault))
    assert pool.decode(JPEG + FAULT_MARKER).width == 96
    assert not list(tokens.iterdir())


def test_decoder_pool_replaces_a_process_killed_while_idle(pool, set_startup_code, tmp_path):
    pid_file = tmp_path / "pid"
    set_startup_code(f"import os, pathlib; pathlib.Path({str(pid_file)!r}).write_text(str(os.getpid()))")
    pool.decode(JPEG)
    os.kill(int(pid_file.read_text()), signal.SIGKILL)
    assert pool.decode(JPEG).width == 96


def test_decoder_pool_blames_no_file_if_the_process_cannot_start(pool, set_startup_code):
    set_startup_code("import os; os._exit(1)")
    with pytest.raises(RuntimeError, match="does not start"):
        pool.decode(JPEG)
