"""Checkpoint folders: finding, writing, sealing and checking them. Needs no ray."""
