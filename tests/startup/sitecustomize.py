"""Python runs this in each process that a test starts, since conftest.py puts it on the path."""

import gc

# With the default of 700, collecting takes about a seventh of the time that RLlib needs to import.
gc.set_threshold(100_000)
