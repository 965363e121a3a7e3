"""Deadlines for Django."""
