"""One file for each format. A format yields tables under their own column names, and no more."""
