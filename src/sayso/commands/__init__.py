"""What the `sayso` command and the top-level functions do."""
