"""Training on many processes and machines, with the results of one process.

Every worker runs the same loop on the same data, and only the calls to the model are divided.
"""
