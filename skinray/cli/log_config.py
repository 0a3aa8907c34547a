"""Logging for the command line: records go to stderr, and `--verbose` adds INFO and DEBUG."""

import logging
import sys

from skinray.escaping import mask_password

_VERBOSE_FORMAT = "%(asctime)s %(levelname)s %(name)s: %(message)s"


class _StderrHandler(logging.Handler):
    """Writes each record, with passwords masked, to the current `sys.stderr`, which a progress bar replaces."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            print(mask_password(self.format(record)), file=sys.stderr, flush=True)
        except Exception:
            self.handleError(record)


_handler = _StderrHandler()


def configure_logging(verbose: bool) -> None:
    """Log skinray's warnings and errors as bare messages or, if `verbose`, every record with its time and origin."""
    _handler.setFormatter(logging.Formatter(_VERBOSE_FORMAT if verbose else None))
    package_logger = logging.getLogger("skinray")
    package_logger.addHandler(_handler)
    package_logger.setLevel(logging.DEBUG if verbose else logging.WARNING)
    # Its only INFO record gives the dashboard's address and the log directory.
    logging.getLogger("skinray.cluster.local_cluster").setLevel(logging.NOTSET if verbose else logging.INFO)
