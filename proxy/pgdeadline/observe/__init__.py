"""Metrics, logs and HTTP endpoints."""
