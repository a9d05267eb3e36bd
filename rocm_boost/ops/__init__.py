"""Tensor functions and Triton kernels. They know nothing of hosts or patching."""
