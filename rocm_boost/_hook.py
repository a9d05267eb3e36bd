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

HOSTS = frozenset({"diffusers", "sglang", "torch", "transformers", "vllm"})
"""The names in `rocm_boost.hosts.HOSTS`, which is too much to import at start-up."""


class Finder:
    """Finds nothing itself: it asks the finders behind it, and listens for the module's end."""

    is_rocm_boost_finder = True  # How `rocm_boost.import_hook` finds it.

    def __init__(self) -> None:
        self.active = True
        self.ran_at_startup = False
        self.failure: str | None = None  # Why it is not active, unless the program asked for that.
        self.watches: Callable[[str], bool] | None = None  # Set once the runtime is up.
        self._searching: set[str] = set()
        # Modules in their body. Python does not mark those that are reloaded or lazily loaded.
        self._running: set[str] = set()

    def find_spec(
        self, name: str, path: "Sequence[str] | None" = None, target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        # Python holds its global import lock here, so nothing below may import.
        if name.partition(".")[0] not in HOSTS or name.startswith("torch."):
            return None
        if name in self._searching or not self._wants(name):
            return None
        self._searching.add(name)  # Other hooks search `sys.meta_path` too, and come back here.
        try:
            spec = self._ask_the_rest(name, path, target)
        finally:
            self._searching.discard(name)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            _listen(spec, self._running, self.loaded)
        return spec

    def _ask_the_rest(
        self, name: str, path: "Sequence[str] | None", target: "ModuleType | None"
    ) -> "ModuleSpec | None":
        finders: list[Any] = list(sys.meta_path)
        # Those in front have had their turn. One that is asked twice may wrap the loader twice.
        for finder in finders[finders.index(self) + 1 if self in finders else 0 :]:
            if hasattr(finder, "find_spec"):
                spec: ModuleSpec | None = finder.find_spec(name, path, target)
                if spec is not None:
                    return spec
            elif sys.version_info < (3, 12) and finder.find_module(name, path) is not None:
                break  # The old protocol: Python knows what to do with such a loader.
        return None

    def _wants(self, name: str) -> bool:
        if self.watches is not None:
            return self.watches(name)
        # A host's module may be the very one that goes on to import torch.
        return self.active and (not self.is_ready("torch") or self.can_help())

    def is_ready(self, name: str) -> bool:
        """Whether the module has run its body to the end. One behind a `LazyLoader` has not."""
        module = sys.modules.get(name)
        if module is None or name in self._running or type(module).__module__ == "importlib.util":
            return False
        return not getattr(_peek(module, "__spec__"), "_initializing", False)

    def can_help(self) -> bool:
        """Whether torch is a ROCm build, or is to be treated as one."""
        version = _peek(sys.modules.get("torch"), "version")
        if version is None:
            return False
        # Documentation builders put a mock in torch's place, and a mock has every attribute.
        is_rocm = isinstance(hip := getattr(version, "hip", None), str) and bool(hip)
        return is_rocm or (
            "os" in sys.modules and bool(sys.modules["os"].getenv("ROCM_BOOST_ARCH"))
        )

    def refresh(self) -> None:
        """Read the variables again, and patch whatever is imported."""
        self.loaded(None)

    def loaded(self, name: "str | None") -> None:
        """Tell the runtime that module `name` has run to its end. Never raises."""
        try:
            if self.watches is not None or self._should_start(name):
                from rocm_boost import runtime

                self.watches = runtime.watches
                runtime.catch_up(name)
        except Exception as error:
            self._give_up(error)

    def _should_start(self, name: "str | None") -> bool:
        return self.active and (name == "torch" or self.is_ready("torch")) and self.can_help()

    def _give_up(self, error: Exception) -> None:
        self.active, self.failure = False, type(error).__name__
        try:
            from rocm_boost import log

            self.failure = log.summary(error)
            log.warn_once(
                "gave up",
                "stopped after an error (%s). No speed-up or repair runs, so output may be wrong",
                self.failure,
            )
            _undo()
        except Exception:  # Our own files are damaged. The program's import must still succeed.
            pass


class _LoaderStandIn:
    """Carries our `exec_module` for a loader that is shared or belongs to another hook."""

    def __init__(self, loader: "Any") -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(self.__dict__.get("_loader"), name)


def _listen(spec: "ModuleSpec", running: "set[str]", loaded: "Callable[[str], None]") -> None:
    """Call `loaded` after the module's body, and leave no trace on the module."""
    loader: Any = spec.loader
    # Python makes one of these for each module, so it can carry the method itself.
    is_plain = type(loader).__name__ == "SourceFileLoader" and "exec_module" not in vars(loader)
    carrier = loader if is_plain else _LoaderStandIn(loader)
    run_body = loader.exec_module

    def exec_module(module: "ModuleType") -> None:
        vars(carrier).pop("exec_module", None)
        if spec.loader is carrier:
            spec.loader = loader
        if _peek(module, "__loader__") is carrier:
            module.__loader__ = loader
        running.add(spec.name)
        try:
            run_body(module)
        except BaseException as error:
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise
        finally:
            running.discard(spec.name)
        loaded(spec.name)

    # Tracebacks and `warnings.warn(stacklevel=...)` skip import frames by this file name.
    exec_module.__code__ = exec_module.__code__.replace(co_filename="<frozen importlib._bootstrap>")
    vars(carrier)["exec_module"] = exec_module
    spec.loader = carrier  # type: ignore[assignment]


def _peek(module: "ModuleType | None", attribute: str) -> "Any":
    try:
        # Plain attribute access would make a lazily loaded module load.
        return object.__getattribute__(module, attribute)
    except AttributeError:
        return None


_FINDER = Finder()


def _finder() -> Finder:
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
    return _FINDER


def install() -> None:
    """Entry point of the `.pth` file, which runs twice in a virtual environment."""
    finder = _finder()
    finder.ran_at_startup = True
    finder.refresh()  # An earlier `.pth` file may have imported torch.


def activate() -> None:
    finder = _finder()
    finder.active, finder.failure = True, None
    finder.refresh()


def deactivate() -> None:
    # The finder stays in `sys.meta_path`: another thread may be iterating over that list.
    _finder().active = False
    _undo()


def _undo() -> None:
    if "rocm_boost.runtime" in sys.modules:
        from rocm_boost import runtime  # Waits, if another thread is still importing it.

        runtime.undo()
