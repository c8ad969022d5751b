"""The interfaces of Lamorel, classic TRL and trlx, translated onto the core."""
