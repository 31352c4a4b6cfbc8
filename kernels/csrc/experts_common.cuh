// What the kernels of the MoE experts share.
#pragma once

#include "launch.cuh"

namespace kernsmith {

__device__ inline float swiglu(float gate, float up) {
  return __fdividef(gate, 1.0f + __expf(-gate)) * up;
}

// -1 for an id out of range.
__device__ inline int expert_of(const Experts& args, int64_t pair) {
  const int64_t id = args.wide_ids ? static_cast<const int64_t*>(args.ids)[pair]
                                   : static_cast<const int32_t*>(args.ids)[pair];
  return uint64_t(id) < uint64_t(args.experts) ? int(id) : -1;
}

// One of the two matrix products, for all experts at once, over rows sorted by expert.
struct Product {
  const uint16_t* weights;
  const uint16_t* in;  // (any, depth)
  uint16_t* out;       // (sorted rows, features)
  const int* starts;   // Each expert's first sorted row.
  const int* gather;   // Each sorted row's row of `in`. Null if `in` is sorted.
  int experts, features, depth;
  bool gated;  // The weights hold a gate and an up row for each feature.
};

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
