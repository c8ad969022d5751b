"""Many processes and machines, with the numbers of one.

Every worker runs the same loop on the same data, and only the model's heavy calls are divided.
Nothing is imported here, so that a run with one worker pays for none of it.
"""
