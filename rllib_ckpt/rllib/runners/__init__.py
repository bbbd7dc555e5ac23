"""What an Algorithm's runners hold beside the learned weights, alike on both stacks.

`capture` gives a saved state. `prepare` does all of its restore that can fail, changes nothing, and
returns the function that commits it.
"""
