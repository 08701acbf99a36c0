"""`python -m tlx_kernels.selftest`, and the references that it judges the kernels by."""
