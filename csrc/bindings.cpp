// The only file that sees pybind11 and torch's tensors. It reads a tensor through its Python
// attributes, so the build parses no torch header and links no torch library.
#include <pybind11/pybind11.h>

#include "registry.h"

namespace py = pybind11;

namespace dnc {
namespace {

std::vector<int64_t> to_integers(py::handle sequence) {
  std::vector<int64_t> values;
  for (py::handle item : sequence) values.push_back(item.cast<int64_t>());
  return values;
}

Tensor to_tensor(const std::string& name, py::handle tensor) {
  static const std::map<std::string, DType> kDTypes = {
      {"torch.uint8", DType::kUInt8},       {"torch.int32", DType::kInt32},
      {"torch.int64", DType::kInt64},       {"torch.float16", DType::kFloat16},
      {"torch.bfloat16", DType::kBFloat16}, {"torch.float32", DType::kFloat32},
      {"torch.float64", DType::kFloat64}};
  const std::string dtype = py::str(tensor.attr("dtype"));
  if (!kDTypes.count(dtype)) throw std::invalid_argument(name + ": no kernel takes " + dtype);
  if (!tensor.attr("is_contiguous")().cast<bool>()) {
    throw std::invalid_argument(name + " must be contiguous");
  }
  return {reinterpret_cast<void*>(tensor.attr("data_ptr")().cast<uintptr_t>()), kDTypes.at(dtype),
          to_integers(tensor.attr("shape"))};
}

Arguments::Value to_value(const std::string& name, py::handle value) {
  if (value.is_none()) return Tensor{};
  if (py::isinstance<py::int_>(value)) return value.cast<int64_t>();
  if (py::isinstance<py::float_>(value)) return value.cast<double>();
  if (py::isinstance<py::tuple>(value) || py::isinstance<py::list>(value)) {
    return to_integers(value);
  }
  return to_tensor(name, value);
}

void launch(const std::string& kernel, const py::dict& values, int threads, int device,
            uintptr_t stream) {
  if (!kernels().count(kernel)) throw std::invalid_argument("no kernel is named " + kernel);
  Arguments args;
  args.threads = threads;
  args.device = device;
  args.stream = reinterpret_cast<void*>(stream);
  for (const auto& [key, value] : values) {
    const std::string name = py::str(key);
    args.set(name, to_value(name, value));
  }
  py::gil_scoped_release unlocked;
  kernels().at(kernel)(args);
}

py::list kernel_names() {
  py::list names;
  for (const auto& entry : kernels()) names.append(entry.first);
  return names;
}

}  // namespace
}  // namespace dnc

PYBIND11_MODULE(dnc_native, module) {
  module.def("launch", &dnc::launch);
  module.def("kernels", &dnc::kernel_names);
}
