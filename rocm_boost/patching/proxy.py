"""A base for an object that stands in for a host's, and differs from it in one method."""

from __future__ import annotations

import copy
from typing import Any

import wrapt


class Proxy(wrapt.CallableObjectProxy):  # type: ignore[misc,type-arg,unused-ignore]
    """wrapt's proxies refuse to be copied or pickled. Here that gives the host's own object."""

    def __copy__(self) -> Any:
        return copy.copy(self.__wrapped__)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.__wrapped__, memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__wrapped__.__reduce_ex__(protocol)
