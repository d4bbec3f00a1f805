"""Backends run graphs of operations. They know nothing of cfg files."""
