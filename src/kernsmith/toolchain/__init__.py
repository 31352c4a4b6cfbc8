"""The compilers of a build. `base` has the protocol; nvcc, CoreX and ROCm have a file each."""
