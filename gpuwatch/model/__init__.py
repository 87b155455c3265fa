"""The vocabulary that every other package shares. The exporter imports it, so it stays light."""
