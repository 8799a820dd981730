"""Checking a model for memorisation while it trains, and rolling it back if a check fails."""
