"""Each cfg section states its options, shapes and stored arrays, and lowers to operations."""
