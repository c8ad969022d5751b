"""The settings of a run: their schema, and how they are read and recorded."""
