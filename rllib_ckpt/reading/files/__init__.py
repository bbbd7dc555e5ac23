"""Opening one file of any format without running its code."""
