import os

# Commands would keep their programs in the user's cache. This comes before JAX is imported.
os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
