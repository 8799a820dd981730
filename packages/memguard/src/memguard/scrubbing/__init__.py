"""`memguard scrub`: a copy of a data set with surrogates in the place of its secrets.

run       the job, and what it tells the user
records   one record as texts for `Replacer`, and back
copies    which records repeat an earlier one
"""
