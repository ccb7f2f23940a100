"""Compute kernels, one package for each kind of device."""
