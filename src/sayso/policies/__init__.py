"""Policies: what acts in an environment, and evaluates recorded moves."""
