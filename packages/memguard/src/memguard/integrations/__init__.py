"""memguard in frameworks that are driven by a YAML file."""
