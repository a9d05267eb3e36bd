"""Speed-ups and repairs for torch programs on AMD GPUs.

Installing the package is enough. The three functions here are its whole Python interface.
"""

# This file runs at every Python start-up, so it imports nothing, not even `typing`.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

__version__ = "0.2.0"
__all__ = ["activate", "deactivate", "status"]


def activate() -> None:
    """Install the import hook, and patch the hosts that are already imported.

    Needed only where `.pth` files do not run, or after `deactivate()`. It reads the
    `ROCM_BOOST_*` variables again, and calling it twice is harmless.
    """
    from rocm_boost import _hook

    _hook.activate()


def deactivate() -> None:
    """Undo every patch, and apply none until `activate()` is called."""
    from rocm_boost import _hook

    _hook.deactivate()


def status() -> "dict[str, Any]":
    """Describe this process as `rocm-boost status --json` does. Never starts the GPU."""
    from rocm_boost.report import describe_process

    return {"version": __version__, **describe_process()}
