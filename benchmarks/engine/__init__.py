"""Benchmarks that run vLLM's real engine."""
