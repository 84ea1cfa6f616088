// Loads SPIR-V modules and launches their kernels on a sycl::queue that is given by address:
// torch's current stream on a GPU, or the queue made here for the CPU device.

#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <optional>
#include <sycl/sycl.hpp>

#include "launcher/arguments.hpp"
#include "launcher/opencl_binary.hpp"
#include "launcher/recording.hpp"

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
  if (device.has(sycl::aspect::ext_intel_pci_address)) {
    facts["pci_address"] = device.get_info<sycl::ext::intel::info::device::pci_address>();
  }
  return facts;
}

// Pinned host memory, which kernels reach at the same address as the host. torch's allocator would
// round its size up to a power of two, and keep it after it is freed.
class HostMemory {
 public:
  HostMemory(uintptr_t queue, size_t bytes)
      : queue_(queue_at(queue)), data_(sycl::aligned_alloc_host(4096, bytes, queue_)) {
    if (!data_) throw std::bad_alloc();
  }
  HostMemory(const HostMemory&) = delete;

  ~HostMemory() {
    try {
      queue_.wait();  // a queued kernel may still use the memory
      sycl::free(data_, queue_);
    } catch (const sycl::exception&) {  // the device is lost, which the next launch reports
    }
  }

  uintptr_t data_ptr() const { return reinterpret_cast<uintptr_t>(data_); }

 private:
  sycl::queue queue_;
  void* data_;
};

sycl::kernel build(sycl::queue& queue, const nb::bytes& module, const std::string& name,
                   const std::vector<std::string>& driver_options, bool is_cpu_binary) {
  const std::string symbol = "__sycl_kernel_" + name;
  if (is_cpu_binary) {
    return opencl::kernel_from(queue, static_cast<const unsigned char*>(module.data()),
                               module.size(), symbol);
  }
  const auto* data = reinterpret_cast<const std::byte*>(module.c_str());
  const std::vector<std::byte> spirv(data, data + module.size());
  nb::gil_scoped_release unlocked;
  auto source = syclex::create_kernel_bundle_from_source(queue.get_context(),
                                                         syclex::source_language::spirv, spirv);
  // Unlike those of SYCL source, the options of SPIR-V reach the driver as they are.
  return syclex::build(source, {queue.get_device()},
                       syclex::properties{syclex::build_options(driver_options)})
      .ext_oneapi_get_kernel(symbol);
}

uintptr_t level_zero_context(uintptr_t queue) {
  return reinterpret_cast<uintptr_t>(
      sycl::get_native<sycl::backend::ext_oneapi_level_zero>(queue_at(queue).get_context()));
}

void submit(sycl::queue& queue, const sycl::kernel& kernel, size_t groups, size_t threads,
            const std::byte* arguments, size_t bytes) {
  // Pointers inside the struct stay resident: the runtime turns indirect access on for every
  // kernel that is built from SPIR-V.
  syclex::submit(queue, [&](sycl::handler& handler) {
    handler.set_arg(0, syclex::raw_kernel_arg(arguments, bytes));
    handler.parallel_for(sycl::nd_range<1>(groups * threads, threads), kernel);
  });
}

void repeat(uintptr_t queue, const std::vector<const Launch<const sycl::kernel*>*>& launches,
            bool blocking) {
  nb::gil_scoped_release unlocked;
  for (const auto* launch : launches) {
    submit(queue_at(queue), *launch->function, launch->groups, launch->threads,
           launch->packed.data(), launch->packed.size());
  }
  if (blocking) queue_at(queue).wait_and_throw();
}

// A graph that the SYCL runtime records, not the driver. It takes all that is submitted to a queue.
class SyclGraph {
 public:
  using Modifiable = syclex::command_graph<syclex::graph_state::modifiable>;

  static bool is_supported(uintptr_t queue) {
    return queue_at(queue).get_device().has(sycl::aspect::ext_oneapi_limited_graph);
  }

  // No aspect tells this. Making an empty graph asks the driver, and leaves the queue alone.
  static bool has_native_recording(uintptr_t queue) try {
    Modifiable(queue_at(queue), {syclex::property::graph::enable_native_recording{}});
    return true;
  } catch (const sycl::exception&) {
    return false;
  }

  explicit SyclGraph(uintptr_t queue) : recording_(queue_at(queue)) {
    recording_.begin_recording(queue_at(queue));
  }

  void finish() {
    nb::gil_scoped_release unlocked;
    recording_.end_recording();
    executable_ = recording_.finalize();
  }

  void replay(uintptr_t queue) {
    nb::gil_scoped_release unlocked;
    syclex::execute_graph(queue_at(queue), executable_.value());
  }

 private:
  Modifiable recording_;
  std::optional<syclex::command_graph<syclex::graph_state::executable>> executable_;
};

class Kernel {
 public:
  // `current_queue` is called at every launch. With `blocking`, a launch returns when the kernel
  // has finished, as torch's own CPU operations do. `module` is SPIR-V, or else what cpu_binary()
  // gave.
  Kernel(nb::callable current_queue, nb::bytes module, const std::string& name,
         const std::vector<std::string>& driver_options, Signature signature, bool blocking,
         bool is_cpu_binary)
      : current_queue_(std::move(current_queue)),
        signature_(std::move(signature)),
        kernel_(new sycl::kernel(build(queue(), module, name, driver_options, is_cpu_binary))),
        blocking_(blocking) {}

  void launch(size_t groups, size_t threads, const nb::kwargs& arguments) const {
    alignas(8) std::byte packed[Signature::kMaxBytes];
    signature_.pack(packed, arguments);
    if (groups == 0) return;
    if (!Recording::offer(kernel_, groups, threads, packed, signature_.bytes(), arguments)) return;
    sycl::queue& on = queue();
    submit(on, *kernel_, groups, threads, packed, signature_.bytes());
    if (blocking_) {
      nb::gil_scoped_release unlocked;
      on.wait_and_throw();
    }
  }

  nb::bytes cpu_binary() const {
    const std::vector<unsigned char> binary = opencl::binary_of(*kernel_);
    return nb::bytes(binary.data(), binary.size());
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
  module.def("level_zero_context", &arc::level_zero_context);
  arc::Recording::bind<const sycl::kernel*>(module);
  module.def("repeat", &arc::repeat, nb::arg("queue"), nb::arg("launches"),
             nb::arg("blocking") = true);
  nb::class_<arc::HostMemory>(module, "HostMemory")
      .def(nb::init<uintptr_t, size_t>())
      .def("data_ptr", &arc::HostMemory::data_ptr);
  nb::class_<arc::SyclGraph>(module, "SyclGraph")
      .def_static("is_supported", &arc::SyclGraph::is_supported)
      .def_static("has_native_recording", &arc::SyclGraph::has_native_recording)
      .def(nb::init<uintptr_t>())
      .def("finish", &arc::SyclGraph::finish)
      .def("replay", &arc::SyclGraph::replay);
  nb::class_<arc::Signature>(module, "Signature")
      .def(nb::init<std::string, nb::list, size_t, int>());
  nb::class_<arc::Kernel>(module, "Kernel")
      .def(nb::init<nb::callable, nb::bytes, const std::string&, const std::vector<std::string>&,
                    arc::Signature, bool, bool>(),
           nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg("is_cpu_binary") = false)
      .def("cpu_binary", &arc::Kernel::cpu_binary)
      .def("launch", &arc::Kernel::launch);
}
