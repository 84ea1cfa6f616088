// Packs Python keyword arguments into a kernel's argument struct, checking each on the way. A
// tensor of the wrong dtype or on the wrong device is an exception here, not a lost GPU later.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <cstring>
#include <limits>
#include <string>
#include <vector>

namespace arc {

namespace nb = nanobind;

class Signature {
 public:
  static constexpr size_t kMaxBytes = 512;

  // `fields` holds (name, kind, offset, dtype). Kinds are struct-module codes: P, q, i, I and f.
  // A dtype of None takes any tensor. `device` is what Tensor.get_device() must return.
  Signature(std::string kernel, nb::list fields, size_t bytes, int device)
      : kernel_(std::move(kernel)), bytes_(bytes), device_(device) {
    if (bytes > kMaxBytes) throw nb::value_error("the kernel's arguments are too large");
    for (nb::handle field : fields) {
      fields_.push_back({intern(nb::cast<const char*>(field[0])),
                         nb::cast<const char*>(field[1])[0], nb::cast<size_t>(field[2]), field[3]});
    }
  }

  size_t bytes() const { return bytes_; }

  // Pointers that are left out are null. Every number must be given.
  void pack(std::byte* to, const nb::kwargs& arguments) const {
    std::memset(to, 0, bytes_);
    size_t used = 0;
    for (const Field& field : fields_) {
      const nb::handle value = PyDict_GetItem(arguments.ptr(), field.name.ptr());
      if (!value) {
        if (field.kind != 'P') fail(field, "is missing");
        continue;
      }
      ++used;
      std::byte* at = to + field.offset;
      switch (field.kind) {
        case 'P': put(at, address(field, value)); break;
        case 'q': put(at, integer<int64_t>(field, value)); break;
        case 'i': put(at, integer<int32_t>(field, value)); break;
        case 'I': put(at, integer<uint32_t>(field, value)); break;
        default: put(at, nb::cast<float>(value));
      }
    }
    if (used != arguments.size()) {
      throw nb::type_error((kernel_ + " was given an argument that it does not have").c_str());
    }
  }

 private:
  struct Field {
    nb::object name;
    char kind;
    size_t offset;
    nb::object dtype;
  };

  static nb::object intern(const char* text) { return nb::steal(PyUnicode_InternFromString(text)); }

  template <class V>
  static void put(std::byte* to, V value) {
    std::memcpy(to, &value, sizeof value);
  }

  [[noreturn]] void fail(const Field& field, const std::string& problem) const {
    const std::string name = nb::str(field.name).c_str();
    throw nb::type_error((kernel_ + ": argument '" + name + "' " + problem).c_str());
  }

  template <class V>
  V integer(const Field& field, nb::handle value) const {
    const long long wide = PyLong_AsLongLong(value.ptr());
    if (wide == -1 && PyErr_Occurred()) throw nb::python_error();
    if (wide < std::numeric_limits<V>::min() || wide > std::numeric_limits<V>::max()) {
      fail(field, "is out of range: " + std::to_string(wide));
    }
    return static_cast<V>(wide);
  }

  uint64_t address(const Field& field, nb::handle tensor) const {
    if (tensor.is_none()) return 0;
    if (!field.dtype.is_none() && !tensor.attr(dtype_).is(field.dtype)) {
      fail(field, std::string("must be ") + nb::str(field.dtype).c_str() + ", not " +
                      nb::str(nb::object(tensor.attr(dtype_))).c_str());
    }
    if (nb::cast<int>(tensor.attr(get_device_)()) != device_) {
      fail(field, std::string("is on the wrong device: ") +
                      nb::str(nb::object(tensor.attr("device"))).c_str());
    }
    return nb::cast<uint64_t>(tensor.attr(data_ptr_)());
  }

  std::string kernel_;
  size_t bytes_;
  int device_;
  std::vector<Field> fields_;
  nb::object dtype_ = intern("dtype"), get_device_ = intern("get_device"),
             data_ptr_ = intern("data_ptr");
};

}  // namespace arc
