"""The audit of a trained model. `memguard.api.audit` starts it, and it goes through, in order:

dataset       statistics of the records, gathered before any model loads
manifest      which of their secrets `memguard scrub` made up
run           each model in turn, in memory or behind a server (`endpoint`, `client`)
scanning      a batch of records through the attacks, to a row each
attribution   why each record's text came back
summary       rates over the rows
results       the report, with what was and was not tested
policy        the limits, and the gate that judges the report by them
"""
