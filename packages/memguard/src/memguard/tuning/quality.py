"""Moved. This goes once its last importers have followed."""

from memguard.tuning.evaluation import held_out_loss as held_out_loss
