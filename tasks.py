"""The builds as invoke tasks. `invoke --help build-ex` lists a task's flags."""

from kernsmith.cli.frontdoors import task

build_ex = task("build_ex")
xllm_kernels = task("xllm_kernels")
flashinfer_wheel = task("flashinfer_wheel")
fastvideo_kernel = task("fastvideo_kernel")
kernels_wheel = task("kernels_wheel")
pytorch_cccl = task("pytorch_cccl")
wheel = task("wheel")
build = task("build")
install = task("install")
