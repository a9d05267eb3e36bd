"""The records that describe a host. They hold no state, and need neither torch nor the host."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from types import ModuleType
from typing import TYPE_CHECKING

from rocm_boost import installed
from rocm_boost.patching.swaps import Swaps
from rocm_boost.verdicts import Advice

if TYPE_CHECKING:
    from rocm_boost.dispatch.call import Spec
    from rocm_boost.dispatch.dispatcher import Dispatcher
    from rocm_boost.dispatch.patch import Patch

VARIABLES_SITE = "torch"
"""What `status` and the store call the site of a patch that sets an environment variable."""


def no_objection(*_: object) -> None:
    return None


@dataclass(frozen=True, eq=False)
class Site:
    """A named place in a host where we step in."""

    name: str
    serves: type[Spec] | Patch
    """The kind of call that passes here, or the patch whose load-time change this is."""
    modules: tuple[str, ...]
    """The module that defines the target, under each name that releases have given it."""
    marker: str
    """A pattern that the module's source matches while the target is there. `status` reads it."""
    install: Callable[[ModuleType, Swaps, Dispatcher], None]
    """Tells `Swaps` what to replace in the module. Raises `Moved` at unexpected code."""
    _: KW_ONLY
    further_modules: str = ""
    """A pattern for the names of more modules to install in, wherever the marker matches."""
    catch_all: bool = False
    """Every eager call of its kind passes here, so it is installed only on a card that needs it."""
    bypassed: Callable[[str], str | None] = no_objection
    """Given an architecture: why the host's defaults never come this way, if they do not."""
    upstream: Callable[[str, str], str | None] = no_objection
    """Given the source and an architecture: what to say if the host tunes this launch itself."""
    users_choice: Callable[[], str | None] = no_objection
    """The host's own setting for this place, if the user has set it. No patch then takes a call."""
    forbids: Callable[[str], str | None] = no_objection
    """Given a library's name: the host's setting that tells us not to use it, if any does."""

    @property
    def host(self) -> str:
        return self.modules[0].partition(".")[0]

    def source(self) -> str:
        """That of the installed release, without importing it. Empty if there is none."""
        return next(filter(None, map(installed.source, self.modules)), "")

    def is_present(self) -> bool:
        """Whether the installed release has the target, judging by its source."""
        return re.search(self.marker, self.source()) is not None


@dataclass(frozen=True, eq=False)
class Host:
    """A library that we patch."""

    name: str
    """As it is imported."""
    title: str
    tested: tuple[str, str] | None
    """The oldest and newest release that CI runs. Sites go by a host's code, not its version."""
    sites: tuple[Site, ...]
    _: KW_ONLY
    variables: tuple[str, ...] = ()
    """The host's own environment variables that a bug report should show."""
    is_batch_invariant: Callable[[], bool] = lambda: False
    """Whether it has promised the same bits whatever the batch, which shape classes would break."""
    backends: Callable[[], Iterable[str]] = tuple
    """Installed packages that race in its trials. An upgrade of one starts them afresh."""
    advice: Callable[[set[str]], Iterable[Advice]] = lambda archs: ()
    """What `status` should tell the owner of these cards."""

    def release(self) -> str:
        """The software that a stored result holds for, as in `diffusers 0.43.0`."""
        return installed.releases(self.name, *self.backends())
