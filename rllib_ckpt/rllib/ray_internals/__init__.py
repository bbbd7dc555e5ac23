"""What depends on Ray's version, its private names and its actors."""
