"""Moved. This goes once its last importers have followed."""

from memguard.tuning.comparison import UNDEFENDED as UNDEFENDED
from memguard.tuning.comparison import findings as findings
