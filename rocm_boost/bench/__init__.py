"""Compares stock with boosted calls through the real hosts, for `bench`, `tune` and the tests."""
