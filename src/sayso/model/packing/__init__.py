"""The prefix-tree engine, which computes each distinct token of a batch once."""
