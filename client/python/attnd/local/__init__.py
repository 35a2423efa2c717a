"""Runs the kernels in this process, through their C interface."""
