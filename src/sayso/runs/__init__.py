"""Run folders, checkpoints and exports on disk. Nothing here imports torch until tensors are read."""
