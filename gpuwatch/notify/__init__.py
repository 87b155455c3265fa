"""Tells people about findings: what is news, how it is worded, and how it is delivered."""
