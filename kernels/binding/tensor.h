// torch tensors, read through Python's stable API. With no torch header, a binding compiles in a
// second and one binary serves every torch.
#pragma once

#ifndef Py_LIMITED_API
#define Py_LIMITED_API 0x030A0000
#endif
#include <Python.h>

#include <initializer_list>

#include "../csrc/kernels.h"

#pragma GCC visibility push(hidden)
namespace kernsmith {

struct PythonError {};  // Thrown once a Python exception is set.

template <class... Values>
[[noreturn]] void fail(PyObject* kind, const char* format, Values... values) {
  PyErr_Format(kind, format, values...);
  throw PythonError{};
}

// Owns the result of a Python call.
class Object {
 public:
  explicit Object(PyObject* result) : object_(result) {
    if (!result) throw PythonError{};
  }
  Object(const Object&) = delete;
  ~Object() { Py_DECREF(object_); }
  operator PyObject*() const { return object_; }

 private:
  PyObject* object_;
};

// Names and torch's objects are looked up once: in each call, that would cost more than a launch.
#define KS_ONCE(expression) \
  ([] { static PyObject* const kept = Py_NewRef(Object(expression)); return kept; }())
#define KS_NAME(text) KS_ONCE(PyUnicode_InternFromString(text))
#define KS_FROM(module, text) \
  KS_ONCE(PyObject_GetAttrString(Object(PyImport_ImportModule(module)), text))
#define KS_TORCH(text) KS_FROM("torch", text)

inline Object attribute(PyObject* of, PyObject* name) { return Object(PyObject_GetAttr(of, name)); }

template <class... Arguments>
Object call(PyObject* on, PyObject* method, const Arguments&... arguments) {
  return Object(PyObject_CallMethodObjArgs(on, method, +arguments..., nullptr));
}

// An argument. Each check raises an error that names it.
class Tensor {
 public:
  Tensor(PyObject* object, const char* name, int dims) : object_(object), name_(name), dims_(dims) {
    if (!PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(KS_TORCH("Tensor")))) {
      fail(PyExc_TypeError, "%s must be a torch.Tensor, not %R", name, Py_TYPE(object));
    }
    const Object shape = attribute(object, KS_NAME("shape"));
    const Object steps = call(object, KS_NAME("stride"));
    if (PyTuple_Size(shape) != dims) {
      fail(PyExc_ValueError, "%s must have %d dimension(s), not shape %S", name, dims, +shape);
    }
    for (int i = 0; i < dims; ++i) {
      sizes[i] = PyLong_AsLongLong(PyTuple_GetItem(shape, i));
      strides[i] = PyLong_AsLongLong(PyTuple_GetItem(steps, i));
    }
  }

  // The index of its dtype among `dtypes`.
  int dtype(std::initializer_list<PyObject*> dtypes, const char* wanted) const {
    const Object own = attribute(object_, KS_NAME("dtype"));
    for (PyObject* const& each : dtypes) {
      if (+own == each) return &each - dtypes.begin();
    }
    fail(PyExc_TypeError, "%s must be %s, not %S", name_, wanted, +own);
  }
  Dtype half_dtype() const {
    return Dtype(dtype({KS_TORCH("float16"), KS_TORCH("bfloat16")}, "float16 or bfloat16"));
  }
  Dtype float_dtype() const {
    return Dtype(dtype({KS_TORCH("float16"), KS_TORCH("bfloat16"), KS_TORCH("float32")},
                       "float16, bfloat16 or float32"));
  }
  void require_dtype(Dtype wanted) const {
    if (wanted == kFp16) dtype({KS_TORCH("float16")}, "float16");
    if (wanted == kBf16) dtype({KS_TORCH("bfloat16")}, "bfloat16");
    if (wanted == kFp32) dtype({KS_TORCH("float32")}, "float32");
  }

  // With `any_row_stride`, rows may lie further apart than their length.
  void require_shape(std::initializer_list<int64_t> shape, bool any_row_stride = false) const {
    bool is_empty = false;
    for (int i = 0; i < dims_; ++i) {
      if (sizes[i] != shape.begin()[i]) {
        fail(PyExc_ValueError, "%s must have size %lld in dimension %d, not %lld", name_,
             (long long)shape.begin()[i], i, (long long)sizes[i]);
      }
      is_empty |= sizes[i] == 0;
    }
    int64_t dense = 1;
    for (int i = dims_ - 1; i >= 0 && !is_empty; dense *= sizes[i--]) {
      if (sizes[i] > 1 && (i == 0 && any_row_stride ? strides[i] < dense : strides[i] != dense)) {
        fail(PyExc_ValueError, "%s must be contiguous, but its stride in dimension %d is %lld",
             name_, i, (long long)strides[i]);
      }
    }
  }

  // torch's current stream on this tensor's GPU.
  Stream stream() const {
    const int index = device();
    const Object handle = call(KS_TORCH("_C"), KS_NAME("_cuda_getCurrentRawStream"),
                               Object(PyLong_FromLong(index)));
    return {PyLong_AsVoidPtr(handle), index};
  }

  template <class Element>
  Element* data(Stream stream, size_t alignment = 1) const {
    if (device() != stream.device) {
      fail(PyExc_ValueError, "%s must be on cuda:%d with the other tensors", name_, stream.device);
    }
    void* pointer = PyLong_AsVoidPtr(call(object_, KS_NAME("data_ptr")));
    if (PyErr_Occurred()) throw PythonError{};
    if (!pointer && PyObject_IsTrue(call(object_, KS_NAME("numel")))) {
      fail(PyExc_RuntimeError, "%s has no memory of its own, as a fake tensor hasn't", name_);
    }
    if (reinterpret_cast<uintptr_t>(pointer) % alignment) {
      fail(PyExc_ValueError, "%s must start on a multiple of %zu bytes", name_, alignment);
    }
    return static_cast<Element*>(pointer);
  }

  int64_t sizes[3], strides[3];

 private:
  int device() const {
    if (+attribute(object_, KS_NAME("is_cuda")) != Py_True) {
      fail(PyExc_ValueError, "%s must be on a GPU, not %S", name_,
           +attribute(object_, KS_NAME("device")));
    }
    return PyLong_AsLong(call(object_, KS_NAME("get_device")));
  }

  PyObject* object_;
  const char* name_;
  int dims_;
};

// The method table's entry for a function that may throw PythonError.
template <void (*Function)(PyObject*, PyObject*)>
PyMethodDef method(const char* name, const char* doc) {
  const PyCFunctionWithKeywords guarded = [](PyObject*, PyObject* args, PyObject* keywords) {
    try {
      Function(args, keywords);
      return Py_NewRef(Py_None);
    } catch (const PythonError&) {
      return static_cast<PyObject*>(nullptr);
    }
  };
  return {name, reinterpret_cast<PyCFunction>(guarded), METH_VARARGS | METH_KEYWORDS, doc};
}

}  // namespace kernsmith
#pragma GCC visibility pop
