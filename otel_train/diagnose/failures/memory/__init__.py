"""Explains a failure for lack of memory, on the GPU or on the host."""
