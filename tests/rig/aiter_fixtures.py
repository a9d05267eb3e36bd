"""SGLang's linear layers, with and without the stand-in aiter."""

import importlib
import sys

import pytest

from tests import rig


@pytest.fixture
def host():
    return importlib.import_module("sglang.multimodal_gen.runtime.layers.linear")


def _forget_aiter():
    for name in ("aiter", "aiter.tuned_gemm"):
        sys.modules.pop(name, None)


@pytest.fixture
def no_aiter_yet(host):
    _forget_aiter()
    yield
    _forget_aiter()


class Aiter:
    """The stand-in aiter, installed and not yet imported. It counts attempts to import it."""

    imports = 0

    def find_spec(self, name, *_):
        self.imports += name == "aiter.tuned_gemm"

    @property
    def is_imported(self):
        return "aiter" in sys.modules

    @property
    def calls(self):
        return sys.modules["aiter.tuned_gemm"].tgemm.calls if self.is_imported else []


@pytest.fixture
def aiter(no_aiter_yet, monkeypatch):
    monkeypatch.syspath_prepend(rig.AITER)
    stand_in = Aiter()
    monkeypatch.setattr(sys, "meta_path", [stand_in, *sys.meta_path])
    return stand_in
