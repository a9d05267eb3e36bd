"""`moe-tile` in vLLM's real engine."""
