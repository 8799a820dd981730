"""Moved. This goes once its last importers have followed."""

from memguard.monitor.rollback import not_saved as not_saved
