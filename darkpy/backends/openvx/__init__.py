"""Run a network in OpenVX's fixed-point arithmetic, to see the numbers that a device would give."""
