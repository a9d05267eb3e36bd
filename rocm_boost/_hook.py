"""The import finder that `rocm_boost.pth` installs.

It runs in every Python process, so it imports only `sys`, and hands over to
`rocm_boost.runtime` only once a ROCm build of torch has been imported.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

HOSTS = frozenset({"diffusers", "sglang", "transformers", "vllm"})


class Finder:
    """Finds nothing itself: it asks the other finders, and listens for the module's end."""

    is_rocm_boost_finder = True  # A class check would fail after `importlib.reload`.

    def __init__(self) -> None:
        self.active = True
        self.ran_at_startup = False
        self.watches: Callable[[str], bool] | None = None  # Set once the runtime is up.
        self._searching: set[str] = set()

    def find_spec(
        self, name: str, path: "Sequence[str] | None" = None, target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        # Python holds its global import lock here, so nothing below may import.
        if name != "torch" and name.partition(".")[0] not in HOSTS:
            return None
        if name in self._searching or not self._wants(name):
            return None
        self._searching.add(name)  # Other hooks search `sys.meta_path` too, and come back here.
        try:
            for finder in list(sys.meta_path):
                find_spec = getattr(finder, "find_spec", None)
                spec: ModuleSpec | None = find_spec(name, path, target) if find_spec else None
                if spec is not None:
                    if hasattr(spec.loader, "exec_module"):
                        _listen(spec, self.loaded)
                    return spec
            return None
        finally:
            self._searching.discard(name)

    def _wants(self, name: str) -> bool:
        if not self.active:
            return False
        if self.watches is not None:
            return self.watches(name)
        # A host's module may be the very one that goes on to import torch.
        return not is_ready("torch") or _can_help()

    def loaded(self, name: "str | None") -> None:
        """Tell the runtime that module `name` has run to its end. Never raises."""
        if not (self.active and (name == "torch" or is_ready("torch")) and _can_help()):
            return
        try:
            from rocm_boost import runtime

            self.watches = runtime.watches
            runtime.catch_up(name)
        except Exception as error:
            self.active = False
            from rocm_boost import log

            log.warn_once("start", "could not start, so no speed-up or repair runs: %r", error)


class _LoaderStandIn:
    """Carries our `exec_module` for a loader that is shared or belongs to another hook."""

    def __init__(self, loader: "Any") -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(self.__dict__.get("_loader"), name)


def _listen(spec: "ModuleSpec", loaded: "Callable[[str], None]") -> None:
    """Call `loaded` after the module's body, and leave no trace on the module."""
    loader: Any = spec.loader
    # Python makes one of these for each module, so it can carry the method itself.
    carrier = loader if type(loader).__name__ == "SourceFileLoader" else _LoaderStandIn(loader)
    run_body = loader.exec_module

    def exec_module(module: "ModuleType") -> None:
        vars(carrier).pop("exec_module", None)
        if spec.loader is carrier:
            spec.loader = loader
        if getattr(module, "__loader__", None) is carrier:
            module.__loader__ = loader
        try:
            run_body(module)
        except BaseException as error:
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise
        loaded(spec.name)

    # Tracebacks and `warnings.warn(stacklevel=...)` skip import frames by this file name.
    exec_module.__code__ = exec_module.__code__.replace(co_filename="<frozen importlib._bootstrap>")
    vars(carrier)["exec_module"] = exec_module
    spec.loader = carrier  # type: ignore[assignment]


def is_ready(name: str) -> bool:
    """Whether the module is imported, and not still running its body."""
    module = sys.modules.get(name)
    if module is None:
        return False
    return not getattr(_peek(module, "__spec__"), "_initializing", False)


def _peek(module: "ModuleType | None", attribute: str) -> "Any":
    try:
        # Plain attribute access would make a lazily loaded module load.
        return object.__getattribute__(module, attribute)
    except AttributeError:
        return None


def _can_help() -> bool:
    version = _peek(sys.modules.get("torch"), "version")
    if version is None:
        return False
    import os  # torch has loaded it.

    return bool(getattr(version, "hip", None) or os.environ.get("ROCM_BOOST_ARCH"))


def installed() -> "Finder | None":
    for finder in sys.meta_path:
        if getattr(type(finder), "is_rocm_boost_finder", False):
            return finder  # type: ignore[return-value]
    return None


def _finder() -> Finder:
    finder = installed()
    if finder is None:
        finder = Finder()
        sys.meta_path.insert(0, finder)
    return finder


def install() -> None:
    """Entry point of the `.pth` file, which runs twice in a virtual environment."""
    finder = _finder()
    finder.ran_at_startup = True
    finder.loaded(None)  # An earlier `.pth` file may have imported torch.


def activate() -> None:
    finder = _finder()
    finder.active = True
    finder.loaded(None)


def deactivate() -> None:
    # The finder stays in `sys.meta_path`: another thread may be iterating over that list.
    _finder().active = False
    runtime = sys.modules.get("rocm_boost.runtime")
    if runtime is not None:
        runtime.undo()
