"""The measurements. Nothing here knows of files, terminals or a training framework."""
