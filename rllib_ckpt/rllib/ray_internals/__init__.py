"""What depends on Ray's version and its private names."""
