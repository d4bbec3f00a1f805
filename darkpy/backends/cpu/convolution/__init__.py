"""Lowering of convolutions: the choice of algorithm, and how each is cut into tasks."""
