"""Find, download and complete a CUDA toolkit, and drive its nvcc."""
