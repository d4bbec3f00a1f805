"""Darknet's own command lines, with the output that scripts parse. See docs/migrating.md."""
