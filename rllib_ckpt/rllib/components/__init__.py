"""What an Algorithm holds beside its networks, alike on both stacks.

`capture` gives a component's saved state. `prepare` does all of its restore that can fail, changes
nothing, and returns the function that commits it.
"""
