"""The name of Lamorel's launcher, for programs that run on sayso."""
