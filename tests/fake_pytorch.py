"""A small project shaped like PyTorch's, and a CCCL repository made of real headers."""

import shutil
from importlib.metadata import version

import upstreams
from support import script, write

CMAKE = """
    cmake_minimum_required(VERSION 3.27)
    project(Torch CXX C)
    if(NOT "$ENV{SCCACHE_NO_DIST_COMPILE}" STREQUAL 1 OR NOT USE_NCCL STREQUAL OFF)
      message(FATAL_ERROR "not configured as PyTorch should be")
    endif()
    find_package(Python REQUIRED)
    set(torch "${Python_SITELIB}/torch")
    include("${torch}/share/cmake/Caffe2/public/utils.cmake")
    include("${torch}/share/cmake/Caffe2/public/cuda.cmake")
    set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/lib)
    file(GLOB sources aten/*.cu aten/*.cpp)
    add_library(torch_cuda SHARED ${sources})
    target_compile_definitions(torch_cuda PRIVATE CUB_WRAPPED_NAMESPACE=at_cuda_detail)
    target_include_directories(torch_cuda SYSTEM PRIVATE ${torch}/include)
    add_library(other SHARED other.cu)
"""


def pytorch(folder, sources):
    """Its build requirement is a torch wheel, for PyTorch's own CMake modules and headers."""
    files = {f"aten/{name}": text for name, text in sources.items()}
    files |= {"CMakeLists.txt": CMAKE, "other.cu": "not a target", "aten/host.cpp": "nor this"}
    files["requirements-build.txt"] = f"torch=={version('torch')}\n"
    upstreams.commit(write(folder, files))
    return folder


def cccl(folder):
    shutil.copytree(upstreams.cccl_headers("13.2.86"), folder / "headers")
    script(
        folder / "ci/install_cccl.sh",
        'mkdir -p "$1" && cp -r "$(dirname "$0")/../headers" "$1/include"',
    )
    upstreams.commit(folder, "good")
    return folder
