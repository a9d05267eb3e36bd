"""AWQ models in vLLM's real engine."""
