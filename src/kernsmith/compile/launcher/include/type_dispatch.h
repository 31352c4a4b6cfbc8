// Lets AT_DISPATCH_* take x.type() again, as it did before torch 2.6.
#pragma once

namespace detail {
template <class Properties>
auto scalar_type(const Properties& properties) -> decltype(properties.scalarType()) {
  return properties.scalarType();
}
}  // namespace detail
