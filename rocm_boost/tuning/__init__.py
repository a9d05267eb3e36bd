"""Measuring on the user's own card, and keeping the answers. Knows nothing of hosts."""
