// Gives a source's own atomicAdd another name, so that it no longer clashes with CUDA's.
// A call with other types than the source's own version has still reaches CUDA's.
#pragma once

template <class Element, class Value>
__device__ auto kernsmith_atomic_add(Element* to, Value value) -> decltype(atomicAdd(to, value)) {
  return atomicAdd(to, value);
}

#define atomicAdd kernsmith_atomic_add
