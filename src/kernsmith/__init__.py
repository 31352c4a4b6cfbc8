"""Checked, incremental builds of GPU kernels, torch extensions and their wheels."""
