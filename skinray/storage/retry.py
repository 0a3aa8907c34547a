"""Retrying storage operations after transient errors."""

import tenacity

retry_on_transient_error = tenacity.retry(
    retry=tenacity.retry_if_exception_type(OSError) & tenacity.retry_if_not_exception_type(FileNotFoundError),
    stop=tenacity.stop_after_attempt(4) | tenacity.stop_after_delay(30),
    wait=tenacity.wait_exponential(multiplier=0.25),
    reraise=True,
)
