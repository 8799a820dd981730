"""Until test_parsers.py imports this from where it now stands."""

from memguard.auditing.report import read_report

StoredReport = read_report
