"""The emulator's one error."""


class Fault(Exception):
    """The code did something that is wrong on a GPU, or that the emulator cannot vouch for."""
