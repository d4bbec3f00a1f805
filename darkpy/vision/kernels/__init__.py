"""Kernels on single images and lists of boxes."""
