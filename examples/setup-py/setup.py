"""An ordinary torch project. Its archs give way to those of `kernsmith wheel . --arch 8.9`."""

from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CUDAExtension

NVCC = ["-std=c++17", *(f"-gencode=arch=compute_{n},code=sm_{n}" for n in (70, 80, 90))]

setup(
    name="saxpy",
    version="1.0",
    packages=["saxpy"],
    install_requires=["torch"],
    ext_modules=[CUDAExtension("saxpy._C", ["saxpy.cu"], extra_compile_args={"nvcc": NVCC})],
    cmdclass={"build_ext": BuildExtension},
)
