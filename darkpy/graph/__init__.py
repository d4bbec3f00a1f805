"""The few operations that every layer lowers to, and passes over graphs of them."""
