# The GPU tests.
