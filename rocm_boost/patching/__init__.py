"""Replacing a host's objects through wrapt, and putting them back."""
