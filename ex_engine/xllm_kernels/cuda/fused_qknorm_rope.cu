// The device code is shared with the kernels wheel.
#include "../../../kernels/csrc/qk_norm_rope.cu"
