"""Turns OTLP, scrapes, Prometheus history and files into `Telemetry`."""
