"""The compilers of a build. `base` has the protocol, which nvcc, CoreX and ROCm follow."""
