"""`repair`: taking what an audit finds out of a trained model.

`run` drives it. `targets` says what must go, `updating` changes the weights while `retaining`
holds the rest of the model, and `judging` ranks each secret on evidence that neither has seen.
"""
