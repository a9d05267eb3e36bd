"""A 3-D convolution: torch's own, or a causal layer's with the padding that precedes it."""
