"""Shows a run as a page, in a terminal and in trackers. This package reads logs, and loads no model."""

from sayso.report.page import write_report

__all__ = ["write_report"]
