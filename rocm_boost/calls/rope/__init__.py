"""Rotary embedding of queries or keys."""
