"""The backend for GPUs, through PyTorch. Tensors are NCHW, with channels last in memory."""
