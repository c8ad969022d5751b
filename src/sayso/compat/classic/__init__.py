"""What the interfaces of classic TRL and trlx share."""
