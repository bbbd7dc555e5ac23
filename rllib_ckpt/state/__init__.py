"""Nested state: walking, converting, comparing and moving it. Needs no ray."""
