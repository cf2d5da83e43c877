"""The HTML page of a run: one file that needs no network and no script."""

from dnc_ext.report.atoms import atoms_of
from dnc_ext.report.page import report_page

__all__ = ["atoms_of", "report_page"]
