"""A stand-in for AMD's aiter. RIG_AITER_FAIL=import or =call makes it fail at that point."""

import os

if os.environ.get("RIG_AITER_FAIL") == "import":
    # The real one raises this, not ImportError, where it finds no ROCm.
    raise RuntimeError("stand-in aiter: told to fail at import")
