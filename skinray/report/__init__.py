"""Self-contained HTML reports, which need no server and no network."""

from skinray.report.generate import write_report

__all__ = ["write_report"]
