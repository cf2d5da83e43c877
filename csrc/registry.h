// The definitions behind arguments.h. One file of each library includes this.
#pragma once

#include "arguments.h"

namespace dnc {

std::map<std::string, Kernel>& kernels() {
  static std::map<std::string, Kernel> registry;
  return registry;
}

bool register_kernel(const char* name, Kernel kernel) {
  return kernels().emplace(name, kernel).second;
}

void Arguments::set(const std::string& name, Value value) { values_[name] = std::move(value); }

template <class T>
const T& Arguments::get(const char* name) const {
  const auto found = values_.find(name);
  if (found == values_.end() || !std::holds_alternative<T>(found->second)) {
    throw std::invalid_argument(std::string("missing or mistyped kernel argument: ") + name);
  }
  return std::get<T>(found->second);
}

const Tensor& Arguments::tensor(const char* name) const { return get<Tensor>(name); }
int64_t Arguments::integer(const char* name) const { return get<int64_t>(name); }
double Arguments::real(const char* name) const { return get<double>(name); }
const std::vector<int64_t>& Arguments::integers(const char* name) const {
  return get<std::vector<int64_t>>(name);
}

}  // namespace dnc
