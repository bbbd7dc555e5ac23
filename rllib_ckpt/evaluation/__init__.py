"""`evaluate`: playing episodes with the policies of a checkpoint."""
