"""Dequantising a GGUF tensor, perhaps with a cast to another dtype."""
