"""A compiled CPU back end for Pallas."""

import os

MAX_ELEMENTS = 2**31 - 1
SUPPORTED_HOST = os.name == "posix"
