"""`make demo`: `prepare` installs it, and `demo` runs it."""
