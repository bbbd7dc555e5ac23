"""What an Algorithm's runners and aggregator actors hold, alike on both stacks.

`capture` gives a part's saved state. `prepare` does all of its restore that can fail, changes
nothing, and returns the function that commits it.
"""
