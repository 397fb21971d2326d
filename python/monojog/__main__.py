"""The `monojog` command."""

import signal
import sys

from monojog import _native


def main() -> int:
    # Python's own handler would only run once the command had returned.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.main(sys.argv)


if __name__ == "__main__":
    sys.exit(main())
