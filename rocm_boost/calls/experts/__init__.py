"""One of the two matrix products of a mixture-of-experts layer: each token times its experts."""
