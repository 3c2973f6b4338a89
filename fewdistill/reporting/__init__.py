"""`report.html`: one self-contained page, built from a run's or a comparison's folder."""

from fewdistill.reporting.page import build_report, write_report

__all__ = ["build_report", "write_report"]
