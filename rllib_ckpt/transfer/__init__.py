"""Taking what one run has learned into another Algorithm: loading, migration and warm starts."""
