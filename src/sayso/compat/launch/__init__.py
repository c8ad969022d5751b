"""`sayso launch`: running a script as accelerate or DeepSpeed would."""
