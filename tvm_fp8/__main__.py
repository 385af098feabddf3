"""`python -m tvm_fp8` is the `tvm-fp8` command."""

import sys

from .cli import main

if __name__ == "__main__":
    sys.exit(main())
