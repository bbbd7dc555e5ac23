"""Writing a policy in the formats that other programs run."""
