"""Heads turn the graph's outputs into results, and truth into the gradient of those outputs."""
