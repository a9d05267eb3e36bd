"""The record of what each program got. `docs/runs.md` describes it, and `report` reads it."""
