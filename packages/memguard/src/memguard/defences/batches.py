"""Moved. This goes once its last importers have followed."""

from memguard.defences.defence import Batch as Batch
from memguard.defences.defence import _Document

Document = _Document
