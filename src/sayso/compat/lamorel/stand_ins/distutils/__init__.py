"""Stands in for the one function of distutils that GLAM uses. Python 3.12 has no distutils."""
