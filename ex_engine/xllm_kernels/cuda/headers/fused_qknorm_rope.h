// The Python function, shared with the kernels wheel.
#pragma once

#include "../../../../kernels/binding/qk_norm_rope.h"
