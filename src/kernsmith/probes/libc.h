// The macros of this header tell which C library a compiler uses.
#include <limits.h>
