// fused_qk_norm_rope for Python, shared by xllm's module and the wheel.
#pragma once

#include "torch_rules.h"

namespace kernsmith {

static void fused_qk_norm_rope(PyObject* positional, PyObject* keywords) {
  static const char* names[] = {"qkv",           "num_heads_q", "num_heads_k",  "num_heads_v",
                                "head_dim",      "eps",         "q_weight",     "k_weight",
                                "cos_sin_cache", "interleaved", "position_ids", nullptr};
  PyObject* objects[5];
  int heads[3], head_dim, interleaved;
  float eps;
  if (!PyArg_ParseTupleAndKeywords(positional, keywords, "OiiiifOOOpO:fused_qk_norm_rope",
                                   const_cast<char**>(names), &objects[0], &heads[0], &heads[1],
                                   &heads[2], &head_dim, &eps, &objects[1], &objects[2],
                                   &objects[3], &interleaved, &objects[4])) {
    throw PythonError{};
  }
  for (int i = 0; i < 3; ++i) {
    if (heads[i] < 0 || heads[i] > 65535) {
      fail(PyExc_ValueError, "%s must be from 0 to 65535, not %d", names[1 + i], heads[i]);
    }
  }
  if (head_dim != 64 && head_dim != 128 && head_dim != 256) {
    fail(PyExc_ValueError, "head_dim must be 64, 128 or 256, not %d", head_dim);
  }
  const Tensor qkv(objects[0], "qkv", 2), q_weight(objects[1], "q_weight", 1),
      k_weight(objects[2], "k_weight", 1), cos_sin(objects[3], "cos_sin_cache", 2),
      position_ids(objects[4], "position_ids", 1);

  QkNormRope args = {};
  args.tokens = qkv.sizes[0];
  args.row_stride = qkv.strides[0];
  args.dtype = qkv.half_dtype();
  qkv.require_shape({args.tokens, (heads[0] + heads[1] + heads[2]) * head_dim}, true);
  for (const Tensor* weight : {&q_weight, &k_weight}) {
    weight->require_dtype(args.dtype);
    weight->require_shape({head_dim});
  }
  args.cos_sin_dtype = cos_sin.float_dtype();
  if (cos_sin.sizes[1] % 2 || cos_sin.sizes[1] > head_dim) {
    fail(PyExc_ValueError, "cos_sin_cache must have an even width up to head_dim, not %lld",
         (long long)cos_sin.sizes[1]);
  }
  args.positions = cos_sin.sizes[0];
  args.rotary = cos_sin.sizes[1];
  cos_sin.require_shape({args.positions, args.rotary});
  position_ids.dtype({KS_TORCH("int64")}, "int64");
  position_ids.require_shape({args.tokens});

  const Stream stream = qkv.stream();
  args.qkv = qkv.data<uint16_t>(stream);
  args.q_weight = q_weight.data<uint16_t>(stream);
  args.k_weight = k_weight.data<uint16_t>(stream);
  args.cos_sin = cos_sin.data<void>(stream);
  args.position_ids = position_ids.data<int64_t>(stream);
  args.q_heads = heads[0];
  args.k_heads = heads[1];
  args.head_dim = head_dim;
  args.eps = eps;
  args.interleaved = interleaved;
  forbid_derivatives(objects[0], {objects[0], objects[1], objects[2], objects[3]});
  mark_written(objects[0], "qkv");
  launch_for_torch(args, stream);
}

// For a module that registers no op for it.
inline void untraceable_qk_norm_rope(PyObject* positional, PyObject* keywords) {
  forbid_tracing();
  fused_qk_norm_rope(positional, keywords);
}

template <void (*Function)(PyObject*, PyObject*) = untraceable_qk_norm_rope>
static PyMethodDef qk_norm_rope_method() {
  return method<Function>(
      "fused_qk_norm_rope",
      "fused_qk_norm_rope(qkv, num_heads_q, num_heads_k, num_heads_v, head_dim, eps, q_weight, "
      "k_weight, cos_sin_cache, interleaved, position_ids)\n--\n\n"
      "RMS-normalise, weight and rotate the Q and K heads of qkv, in place.");
}

}  // namespace kernsmith
