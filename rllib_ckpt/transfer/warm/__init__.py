"""`warm_start`, and what it shares with the move to the new API stack."""
