import os
import signal

# Commands would keep their programs in the user's cache. This comes before JAX is imported.
os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
# A shell's background job ignores Ctrl-C, and some tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)
