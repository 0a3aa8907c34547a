import time


def wait_until(condition, timeout_seconds=240):
    """Poll `condition` until it returns a true value. Fail after `timeout_seconds`."""
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline, f"timed out after {timeout_seconds} s"
        time.sleep(0.1)
