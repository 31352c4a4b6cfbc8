cmake_minimum_required(VERSION 3.26)
project(kernsmith_kernels LANGUAGES CXX)

set(GPU_BACKEND CUDA CACHE STRING "CUDA or ROCM")
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(kernels experts qk_norm_rope routing)
if(NOT GPU_BACKEND STREQUAL ROCM)
  enable_language(CUDA)
endif()

find_package(Python REQUIRED COMPONENTS Interpreter Development.SABIModule)
Python_add_library(_C MODULE USE_SABI 3.10 WITH_SOABI binding/module.cpp)

if(GPU_BACKEND STREQUAL ROCM)
  # hipcc is called directly: CMake's HIP language doesn't find Debian's ROCm.
  find_program(HIPCC hipcc REQUIRED)
  cmake_path(GET HIPCC PARENT_PATH rocm_bin)
  find_library(HIP_RUNTIME amdhip64 HINTS ${rocm_bin}/../lib REQUIRED)
  list(TRANSFORM GPU_TARGETS PREPEND --offload-arch= OUTPUT_VARIABLE offload)
  foreach(kernel IN LISTS kernels)
    set(source ${PROJECT_SOURCE_DIR}/csrc/${kernel}.cu)
    add_custom_command(
      OUTPUT ${kernel}.o
      COMMAND ${CMAKE_HIP_COMPILER_LAUNCHER} ${HIPCC} -x hip -std=c++17 -O3 -fPIC ${offload}
              -MD -MF ${kernel}.d -c ${source} -o ${kernel}.o
      DEPENDS ${source}
      DEPFILE ${kernel}.d
      VERBATIM)
    target_sources(_C PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/${kernel}.o)
  endforeach()
  target_link_libraries(_C PRIVATE ${HIP_RUNTIME})
else()
  # The runtime is linked statically, so the wheel doesn't depend on torch's CUDA version.
  list(TRANSFORM kernels REPLACE "(.+)" "csrc/\\1.cu" OUTPUT_VARIABLE sources)
  target_sources(_C PRIVATE ${sources})
  set_target_properties(_C PROPERTIES CUDA_RUNTIME_LIBRARY Static)
  # nvcc puts its process id in local symbols, which would make each wheel differ.
  target_link_options(_C PRIVATE LINKER:--discard-all)
endif()

install(TARGETS _C LIBRARY DESTINATION kernsmith_kernels)
