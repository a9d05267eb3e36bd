"""Causal attention of a server's batch over its paged cache, as one call of the host's."""
