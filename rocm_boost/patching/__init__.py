"""The patch engine: what a patch is, how it is applied and undone, and who decides a call."""
