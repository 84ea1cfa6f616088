// Loads SPIR-V modules and launches their kernels on a sycl::queue that is given by address:
// torch's current stream on a GPU, or the queue made here for the CPU device.

#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <sycl/sycl.hpp>

#include "launcher/arguments.hpp"

namespace arc {
namespace {

namespace syclex = sycl::ext::oneapi::experimental;

sycl::queue& queue_at(uintptr_t address) { return *reinterpret_cast<sycl::queue*>(address); }

// Never destroyed: the runtime unloads its adapters before static destructors run.
uintptr_t cpu_queue() {
  static auto* queue = new sycl::queue(sycl::cpu_selector_v, sycl::property::queue::in_order());
  return reinterpret_cast<uintptr_t>(queue);
}

nb::dict describe(uintptr_t queue) {
  namespace info = sycl::info::device;
  const sycl::device device = queue_at(queue).get_device();
  nb::dict facts;
  facts["name"] = device.get_info<info::name>();
  facts["compute_units"] = device.get_info<info::max_compute_units>();
  facts["driver"] = device.get_info<info::driver_version>();
  return facts;
}

sycl::kernel build(sycl::queue& queue, const nb::bytes& module, const std::string& name,
                   const std::vector<std::string>& driver_options) {
  const auto* data = reinterpret_cast<const std::byte*>(module.c_str());
  const std::vector<std::byte> spirv(data, data + module.size());
  nb::gil_scoped_release unlocked;
  // The runtime hands the driver only what follows -Xs.
  std::vector<std::string> options;
  for (const std::string& option : driver_options) options.push_back("-Xs " + option);
  auto source = syclex::create_kernel_bundle_from_source(queue.get_context(),
                                                         syclex::source_language::spirv, spirv);
  return syclex::build(source, {queue.get_device()},
                       syclex::properties{syclex::build_options(options)})
      .ext_oneapi_get_kernel("__sycl_kernel_" + name);
}

void submit(sycl::queue& queue, const sycl::kernel& kernel, const sycl::nd_range<1>& range,
            const std::byte* arguments, size_t bytes) {
  // Pointers inside the struct stay resident: the runtime turns indirect access on for every
  // kernel that is built from SPIR-V.
  syclex::submit(queue, [&](sycl::handler& handler) {
    handler.set_arg(0, syclex::raw_kernel_arg(arguments, bytes));
    handler.parallel_for(range, kernel);
  });
}

// A launch that can be repeated. These stand in for graphs on the CPU device, which has none.
struct Launch {
  const sycl::kernel* kernel;
  sycl::nd_range<1> range;
  std::vector<std::byte> packed;
  nb::object arguments;  // keeps the tensors alive
};

// The list that launches are appended to, instead of being run. Its owner keeps it alive.
thread_local PyObject* recording = nullptr;

void record_into(nb::handle launches) {
  recording = launches.is_none() ? nullptr : nb::cast<nb::list>(launches).ptr();
}

void repeat(uintptr_t queue, const std::vector<const Launch*>& launches) {
  nb::gil_scoped_release unlocked;
  for (const Launch* launch : launches) {
    submit(queue_at(queue), *launch->kernel, launch->range, launch->packed.data(),
           launch->packed.size());
  }
  queue_at(queue).wait_and_throw();
}

class Kernel {
 public:
  // `current_queue` is called at every launch. With `blocking`, a launch returns when the kernel
  // has finished, as torch's own CPU operations do.
  Kernel(nb::callable current_queue, nb::bytes module, const std::string& name,
         const std::vector<std::string>& driver_options, Signature signature, bool blocking)
      : current_queue_(std::move(current_queue)),
        signature_(std::move(signature)),
        kernel_(new sycl::kernel(build(queue(), module, name, driver_options))),
        blocking_(blocking) {}

  void launch(size_t groups, size_t threads, const nb::kwargs& arguments) const {
    alignas(8) std::byte packed[Signature::kMaxBytes];
    signature_.pack(packed, arguments);
    if (groups == 0) return;
    const sycl::nd_range<1> range(groups * threads, threads);
    if (recording) {
      Launch launch{kernel_, range, {packed, packed + signature_.bytes()}, arguments};
      return nb::borrow<nb::list>(recording).append(std::move(launch));
    }
    sycl::queue& on = queue();
    submit(on, *kernel_, range, packed, signature_.bytes());
    if (blocking_) {
      nb::gil_scoped_release unlocked;
      on.wait_and_throw();
    }
  }

 private:
  sycl::queue& queue() const { return queue_at(nb::cast<uintptr_t>(current_queue_())); }

  nb::callable current_queue_;
  Signature signature_;
  const sycl::kernel* kernel_;  // outlives the runtime's teardown, like the queue
  bool blocking_;
};

}  // namespace
}  // namespace arc

NB_MODULE(_launcher, module) {
  namespace nb = nanobind;
  nb::set_leak_warnings(false);
  module.def("cpu_queue", &arc::cpu_queue);
  module.def("describe", &arc::describe);
  module.def("record_into", &arc::record_into, nb::arg("launches").none());
  module.def("repeat", &arc::repeat);
  nb::class_<arc::Launch>(module, "Launch");
  nb::class_<arc::Signature>(module, "Signature")
      .def(nb::init<std::string, nb::list, size_t, int>());
  nb::class_<arc::Kernel>(module, "Kernel")
      .def(nb::init<nb::callable, nb::bytes, const std::string&, const std::vector<std::string>&,
                    arc::Signature, bool>())
      .def("launch", &arc::Kernel::launch);
}
