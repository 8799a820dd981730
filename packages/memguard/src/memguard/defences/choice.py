"""Moved. This goes once its last importers have followed."""

from memguard.defences.defence import Defences

Choice = Defences
