"""Which tokens of which requests run in each step. Integers only."""
