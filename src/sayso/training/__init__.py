"""The loop that joins an agent, a source of episodes and a learner, and the run folder that it writes."""
