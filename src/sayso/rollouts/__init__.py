"""Collecting the episodes of an update."""
