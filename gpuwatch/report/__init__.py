"""A recording's results, for the terminal, for programs and as one HTML page."""
