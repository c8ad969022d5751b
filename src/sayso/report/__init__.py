"""Showing a run: as a page, in a terminal and in trackers. It reads files, and knows nothing of models."""

from sayso.report.page import write_report

__all__ = ["write_report"]
