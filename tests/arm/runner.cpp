// Serves launches over standard input and output, in place of Python's bindings. __init__.py has
// the other end. A message is 64-bit words and counted bytes.
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "registry.h"

namespace {

constexpr int64_t kAlignment = 64;  // of torch's storages

void read(void* to, size_t bytes) {
  if (fread(to, 1, bytes, stdin) != bytes) exit(0);
}

template <class T = int64_t>
T word() {
  T value;
  read(&value, sizeof value);
  return value;
}

std::vector<int64_t> words() {
  std::vector<int64_t> values(word());
  for (int64_t& value : values) value = word();
  return values;
}

std::string text() {
  std::string value(word(), ' ');
  read(value.data(), value.size());
  return value;
}

void write(const void* from, int64_t bytes) {
  fwrite(&bytes, sizeof bytes, 1, stdout);
  fwrite(from, 1, bytes, stdout);
}

dnc::Arguments::Value value(const std::vector<char*>& storages) {
  const std::string kind = text();
  if (kind == "none") return dnc::Tensor{};
  if (kind == "integer") return word();
  if (kind == "real") return word<double>();
  if (kind == "integers") return words();
  const std::vector<int64_t> place = words();  // storage, byte offset, dtype
  return dnc::Tensor{storages[place[0]] + place[1], dnc::DType(place[2]), words()};
}

}  // namespace

int main() {
  for (;;) {
    const std::string kernel = text();
    dnc::Arguments args;
    args.threads = word();
    const std::vector<int64_t> sizes = words();
    std::vector<char*> storages;
    for (const int64_t size : sizes) {
      const int64_t rounded = (size + kAlignment - 1) / kAlignment * kAlignment;
      storages.push_back(size ? static_cast<char*>(aligned_alloc(kAlignment, rounded)) : nullptr);
      read(storages.back(), size);
    }
    for (int64_t count = word(); count > 0; --count) {
      const std::string name = text();
      args.set(name, value(storages));
    }
    std::string refusal;
    try {
      dnc::kernels().at(kernel)(args);
    } catch (const std::invalid_argument& error) {
      refusal = error.what();
    }
    for (size_t i = 0; i < sizes.size(); ++i) {
      write(storages[i], sizes[i]);
      free(storages[i]);
    }
    write(refusal.data(), refusal.size());
    fflush(stdout);
  }
}
