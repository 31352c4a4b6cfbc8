// kernsmith_kernels._C: the kernels as plain functions. The package makes torch ops of them.
#include "qk_norm_rope.h"

namespace kernsmith {

// A new tensor on the device of `like`. torch's allocator keeps it safe in streams and graphs.
static Object new_bytes(PyObject* like, size_t bytes) {
  const Object shape(Py_BuildValue("((n))", Py_ssize_t(bytes)));
  const Object dtype(Py_BuildValue("{sO}", "dtype", KS_TORCH("uint8")));
  return Object(PyObject_Call(attribute(like, KS_NAME("new_empty")), shape, dtype));
}

static void moe_topk_softmax(PyObject* positional, PyObject*) {
  PyObject* objects[3];
  if (!PyArg_ParseTuple(positional, "OOO", &objects[0], &objects[1], &objects[2])) {
    throw PythonError{};
  }
  const Tensor logits(objects[0], "logits", 2), weights(objects[1], "weights", 2),
      ids(objects[2], "ids", 2);
  const int64_t tokens = logits.sizes[0], experts = logits.sizes[1], top_k = weights.sizes[1];
  const Dtype dtype = logits.float_dtype();
  logits.require_shape({tokens, experts});
  weights.require_dtype(kFp32);
  weights.require_shape({tokens, top_k});
  ids.dtype({KS_TORCH("int32")}, "int32");
  ids.require_shape({tokens, top_k});
  if (experts > kMaxExperts) {
    fail(PyExc_ValueError, "logits must have at most %d experts", kMaxExperts);
  }
  if (top_k < 1 || top_k > kMaxTopK || top_k > experts) {
    fail(PyExc_ValueError, "top_k must be from 1 to %d, and at most the experts", kMaxTopK);
  }
  const Stream on = logits.stream();
  launch_for_torch(Routing{logits.data<void>(on), weights.data<float>(on), ids.data<int32_t>(on),
                           nullptr, tokens, experts, top_k, dtype},
                   on);
  forbid_derivatives(objects[1], {objects[0]});
}

static void moe_experts(PyObject* positional, PyObject*) {
  PyObject* objects[6];
  if (!PyArg_ParseTuple(positional, "OOOOOO", &objects[0], &objects[1], &objects[2], &objects[3],
                        &objects[4], &objects[5])) {
    throw PythonError{};
  }
  const Tensor x(objects[0], "x", 2), w13(objects[1], "w13", 3), w2(objects[2], "w2", 3),
      weights(objects[3], "weights", 2), ids(objects[4], "ids", 2), out(objects[5], "out", 2);
  Experts args = {};
  args.tokens = x.sizes[0];
  args.hidden = x.sizes[1];
  args.experts = w2.sizes[0];
  args.inner = w2.sizes[2];
  args.top_k = ids.sizes[1];
  args.dtype = x.half_dtype();
  for (const Tensor* same : {&w13, &w2, &out}) same->require_dtype(args.dtype);
  weights.require_dtype(kFp32);
  args.wide_ids = ids.dtype({KS_TORCH("int32"), KS_TORCH("int64")}, "int32 or int64");
  for (const Tensor* rows : {&x, &out}) rows->require_shape({args.tokens, args.hidden});
  w2.require_shape({args.experts, args.hidden, args.inner});
  w13.require_shape({args.experts, 2 * args.inner, args.hidden});
  for (const Tensor* pairs : {&ids, &weights}) pairs->require_shape({args.tokens, args.top_k});
  if (args.hidden % 8 || args.inner % 8) {
    fail(PyExc_ValueError, "%s", "the last two sizes of w2 must be multiples of 8");
  }
  const Stream on = x.stream();
  args.scratch_size = scratch_bytes(args);
  const Object scratch = new_bytes(objects[0], args.scratch_size);
  args.x = x.data<uint16_t>(on, 16);
  args.w13 = w13.data<uint16_t>(on, 16);
  args.w2 = w2.data<uint16_t>(on, 16);
  args.weights = weights.data<float>(on);
  args.ids = ids.data<void>(on);
  args.out = out.data<uint16_t>(on, 16);
  args.scratch = Tensor(scratch, "scratch", 1).data<void>(on);
  launch_for_torch(args, on);
  forbid_derivatives(objects[5], {objects[0], objects[1], objects[2], objects[3]});
}

}  // namespace kernsmith

PyMODINIT_FUNC PyInit__C() {
  using namespace kernsmith;
  static PyMethodDef methods[] = {
      qk_norm_rope_method<kernsmith::fused_qk_norm_rope>(),
      method<moe_topk_softmax>("moe_topk_softmax", "Fill weights and ids from logits."),
      method<moe_experts>("moe_experts", "Fill out from x, w13, w2, weights and ids."),
      {},
  };
  static PyModuleDef module = {PyModuleDef_HEAD_INIT, "_C", nullptr, -1, methods};
  return PyModule_Create(&module);
}
