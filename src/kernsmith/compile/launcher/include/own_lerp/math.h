// Since C++20, <math.h> puts std::lerp in the global namespace, where many kernels have their own.
// This includes the real header with that one using-declaration aimed at something harmless.
#pragma once
#include <cmath>

namespace std {
struct kernsmith_no_lerp;
}

#define lerp kernsmith_no_lerp
#include_next <math.h>
#undef lerp
