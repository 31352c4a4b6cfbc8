// With no heavy header of torch's, this compiles in seconds.
#include <Python.h>
#include <c10/cuda/CUDAStream.h>

__global__ void saxpy(float a, const float* x, float* y, long count) {
  const long i = blockIdx.x * long(blockDim.x) + threadIdx.x;
  if (i < count) y[i] += a * x[i];
}

static PyObject* launch(PyObject*, PyObject* arguments) {
  float a;
  long x, y, count;
  if (!PyArg_ParseTuple(arguments, "flll", &a, &x, &y, &count)) return nullptr;
  const cudaStream_t stream = c10::cuda::getCurrentCUDAStream();
  if (count) saxpy<<<(count + 255) / 256, 256, 0, stream>>>(a, (float*)x, (float*)y, count);
  Py_RETURN_NONE;
}

PyMODINIT_FUNC PyInit__C() {
  static PyMethodDef methods[] = {{"launch", launch, METH_VARARGS}, {}};
  static PyModuleDef module = {PyModuleDef_HEAD_INIT, "_C", nullptr, -1, methods};
  return PyModule_Create(&module);
}
