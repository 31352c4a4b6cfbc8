// What one of torch's own ops does around its kernel: the device, autograd, and errors.
#pragma once

#include "tensor.h"

#pragma GCC visibility push(hidden)
namespace kernsmith {

inline bool is_true(PyObject* function) { return +Object(PyObject_CallNoArgs(function)) == Py_True; }

template <class... Arguments>
Object apply(PyObject* function, const Arguments&... arguments) {
  return Object(PyObject_CallFunctionObjArgs(function, +arguments..., nullptr));
}

// Launches on the stream's device, and raises an error if that fails. torch changes the device and
// changes it back, since it does that without making a context on a GPU that has none.
template <class Arguments>
void launch_for_torch(const Arguments& args, Stream stream) {
  const Object wanted(PyLong_FromLong(stream.device));
  const Object before = apply(KS_FROM("torch._C", "_cuda_exchangeDevice"), wanted);
  const Status status = launch(args, stream);
  if (PyLong_AsLong(before) != stream.device) {
    apply(KS_FROM("torch._C", "_cuda_maybeExchangeDevice"), before);
  }
  if (status == kBadArgument) fail(PyExc_ValueError, "%s", "a size is beyond the kernel's limits");
  if (status != kOk) fail(PyExc_RuntimeError, "the kernel didn't launch: %s", last_error());
}

// For a function that is no registered op. A tracer sees only those, so its graph would lack the kernel.
inline void forbid_tracing() {
  const bool has_proxies =
      PyLong_AsLong(apply(KS_FROM("torch._C", "_len_torch_dispatch_stack"))) &&
      +apply(KS_FROM("torch._C", "_get_dispatch_mode"),
             attribute(KS_FROM("torch._C", "_TorchDispatchModeKey"), KS_NAME("PROXY"))) != Py_None;
  if (has_proxies || is_true(KS_FROM("torch._C", "_is_tracing")) ||
      is_true(KS_FROM("torch._C", "_are_functorch_transforms_active"))) {
    fail(PyExc_RuntimeError, "%s",
         "this function can't be traced or transformed. The ops of kernsmith_kernels can");
  }
}

// Refuses an input with a forward-mode tangent, which the result would silently lack.
inline void forbid_tangents(std::initializer_list<PyObject*> inputs) {
  PyObject* const forward = KS_ONCE(PyImport_ImportModule("torch.autograd.forward_ad"));
  if (PyLong_AsLong(attribute(forward, KS_NAME("_current_level"))) < 0) return;
  for (PyObject* input : inputs) {
    if (+attribute(call(forward, KS_NAME("unpack_dual"), input), KS_NAME("tangent")) != Py_None) {
      fail(PyExc_RuntimeError, "%s", "kernsmith's kernels have no forward-mode derivative");
    }
  }
}

// Makes a derivative through `out` an error. `out` comes to depend on an empty piece of each input
// that wants a gradient, and that piece refuses its own.
inline void forbid_derivatives(PyObject* out, std::initializer_list<PyObject*> inputs) {
  static PyMethodDef refusal = {"refuse", [](PyObject*, PyObject*) {
    return PyErr_Format(PyExc_RuntimeError, "kernsmith's kernels have no backward pass");
  }, METH_O};
  forbid_tangents(inputs);
  if (!is_true(KS_TORCH("is_grad_enabled"))) return;
  for (PyObject* input : inputs) {
    if (+attribute(input, KS_NAME("requires_grad")) != Py_True) continue;
    const Object zero(PyLong_FromLong(0));
    const Object nothing = call(call(input, KS_NAME("narrow"), zero, zero, zero), KS_NAME("sum"));
    call(nothing, KS_NAME("register_hook"), Object(PyCFunction_New(&refusal, nullptr)));
    call(call(out, KS_NAME("narrow"), zero, zero, zero), KS_NAME("add_"), nothing);
  }
}

// Tells autograd that a tensor is about to change, so that a backward pass which saved it fails.
inline void mark_written(PyObject* tensor, const char* name) {
  if (+call(tensor, KS_NAME("is_inference")) != Py_True) {
    apply(KS_FROM("torch.autograd.graph", "increment_version"), tensor);
  } else if (!is_true(KS_TORCH("is_inference_mode_enabled"))) {
    fail(PyExc_RuntimeError, "%s is an inference tensor, so only inference mode may change it", name);
  }
}

}  // namespace kernsmith
#pragma GCC visibility pop
