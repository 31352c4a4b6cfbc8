"""The builds as invoke tasks. `invoke --help build-ex` lists a task's flags, which may follow `--`."""

import kernsmith

build_ex = kernsmith.task("build_ex")
xllm_kernels = kernsmith.task("xllm_kernels")
flashinfer_wheel = kernsmith.task("flashinfer_wheel")
fastvideo_kernel = kernsmith.task("fastvideo_kernel")
pytorch_cccl = kernsmith.task("pytorch_cccl")
kernels_wheel = kernsmith.task("kernels_wheel")
wheel = kernsmith.task("wheel")
build = kernsmith.task("build")
install = kernsmith.task("install")
doctor = kernsmith.task("doctor")
clean = kernsmith.task("clean")
