"""`python -m rocm_boost`."""

import sys

from rocm_boost.cli import main

if __name__ == "__main__":
    sys.exit(main())
