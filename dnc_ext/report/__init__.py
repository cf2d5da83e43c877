"""HTML pages, each one file that needs no network and no script."""

from dnc_ext.report.page import check_page, contact_sheet, report_page, unusual_page

__all__ = ["check_page", "contact_sheet", "report_page", "unusual_page"]
