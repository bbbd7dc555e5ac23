"""Writing a policy for other programs. `file_formats.py` has the table of formats."""
