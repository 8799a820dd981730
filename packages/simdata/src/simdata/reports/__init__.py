"""Previews and pages."""
