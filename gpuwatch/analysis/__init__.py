"""Pure analysis: no I/O and no clock."""
