"""Models with heads."""
