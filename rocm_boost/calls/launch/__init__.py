"""Launches of a host's Triton kernels. `specs` has a kind of call for each family of kernel."""
