"""One view of the checkpoints of all Ray releases."""
