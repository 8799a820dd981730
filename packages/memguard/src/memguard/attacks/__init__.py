"""The attacks: tokens in, scores out. Nothing here knows of files, terminals or trainers.

`prompts` plans what to ask about a record, and `extraction` runs every attack on a batch of plans.
"""
