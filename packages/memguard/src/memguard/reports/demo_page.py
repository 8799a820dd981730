"""Moved. This goes once its last importers have followed."""

from memguard.reports.comparison_page import demo_page as demo_page
