// After torch.ops.load_library("build/ops.so"), this is torch.ops.demo.scaled.
#include <torch/library.h>

extern "C" float scale_on_gpu(float x);

TORCH_LIBRARY(demo, m) {
  m.def("scaled(float x) -> float", [](double x) -> double { return scale_on_gpu(x); });
}
