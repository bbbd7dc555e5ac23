"""Proof that a checkpoint restores what was saved."""
