#include "fused_qknorm_rope.h"

PyMODINIT_FUNC PyInit_xllm_fused_qknorm_rope() {
  static PyMethodDef methods[] = {kernsmith::qk_norm_rope_method(), {}};
  static PyModuleDef module = {PyModuleDef_HEAD_INIT, "xllm_fused_qknorm_rope",
                               "Fused QK-norm and RoPE.", -1, methods};
  return PyModule_Create(&module);
}
