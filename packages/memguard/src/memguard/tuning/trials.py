"""Moved. This goes once its last importers have followed."""

from memguard.tuning.comparison import Arm as Arm
from memguard.tuning.comparison import run_trial as run_trial
from memguard.tuning.evaluation import Evaluator

Examiner = Evaluator
