"""Darknet's files, as text and bytes. Nothing here knows what a layer computes."""
