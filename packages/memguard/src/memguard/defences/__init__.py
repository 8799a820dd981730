"""The defences, joined to training frameworks."""
