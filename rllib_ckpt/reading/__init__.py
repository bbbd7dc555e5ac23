"""Opening checkpoint files without running their code. Needs no ray."""
