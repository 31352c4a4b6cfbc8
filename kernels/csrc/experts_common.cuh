// What the kernels of the MoE experts share.
#pragma once

#include "launch.cuh"

namespace kernsmith {

__device__ inline float swiglu(float gate, float up) {
  return __fdividef(gate, 1.0f + __expf(-gate)) * up;
}

__device__ inline bool is_expert(const Experts& args, int id) {
  return id >= 0 && id < args.experts;
}

// One value of an expert's activation for one token, computed by a whole group of lanes.
template <class T>
__device__ inline float activation(const Experts& args, int64_t token, int expert, int index) {
  const int hidden = args.hidden;
  const uint16_t* x = args.x + token * hidden;
  const uint16_t* gate_row = args.w13 + (expert * 2 * args.inner + index) * hidden;
  const uint16_t* up_row = gate_row + args.inner * hidden;
  float gate = 0, up = 0;
#pragma unroll 4
  for (int column = threadIdx.x % kGroup * 8; column < hidden; column += kGroup * 8) {
    float inputs[8];
    widen8<T>(load8(x + column), inputs);
    gate = dot8<T>(load8(gate_row + column), inputs, gate);
    up = dot8<T>(load8(up_row + column), inputs, up);
  }
  return swiglu(group_sum(gate), group_sum(up));
}

}  // namespace kernsmith
