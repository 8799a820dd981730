"""Moved. This goes once its last importers have followed."""

from memguard.integrations.config import Block as Block
