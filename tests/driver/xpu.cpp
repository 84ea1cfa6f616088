// The SYCL calls that torch's xpu build would make for us: its list of devices, their properties,
// queues, memory, and a graph with native recording.
#include <sstream>
#include <sycl/sycl.hpp>

namespace {

namespace syclex = sycl::ext::oneapi::experimental;
using Recording = syclex::command_graph<syclex::graph_state::modifiable>;
using Executable = syclex::command_graph<syclex::graph_state::executable>;

// As in torch, those of the first Level Zero platform with a discrete GPU, or else with any.
const std::vector<sycl::device>& gpus() {
  static auto* found = [] {
    for (bool integrated : {false, true}) {
      for (const sycl::platform& platform : sycl::platform::get_platforms()) {
        if (platform.get_backend() != sycl::backend::ext_oneapi_level_zero) continue;
        const auto devices = platform.get_devices(sycl::info::device_type::gpu);
        if (devices.empty()) continue;
        if (devices[0].has(sycl::aspect::ext_oneapi_is_integrated_gpu) == integrated) {
          return new std::vector(devices);
        }
      }
    }
    return new std::vector<sycl::device>;
  }();
  return *found;
}

}  // namespace

extern "C" {

int device_count() { return gpus().size(); }

// As JSON. The last three are not among torch's.
const char* properties(int index) {
  namespace info = sycl::info::device;
  namespace intel = sycl::ext::intel::info::device;
  const sycl::device& gpu = gpus().at(index);
  std::ostringstream json;
  const auto text = [&](const char* name, const std::string& value) {
    json << '"' << name << "\": \"" << value << "\", ";
  };
  const auto value = [&](const char* name, auto number) {
    json << '"' << name << "\": " << std::boolalpha << number << ", ";
  };
  const auto extension = [&](const char* name) {
    return gpu.ext_oneapi_supports_cl_extension(name, nullptr);
  };
  json << '{';
  text("name", gpu.get_info<info::name>());
  text("driver_version", gpu.get_info<info::driver_version>());
  value("device_id", gpu.get_info<intel::device_id>());
  value("gpu_eu_count", gpu.get_info<intel::gpu_eu_count>());
  value("total_memory", gpu.get_info<info::global_mem_size>());
  value("local_mem_size", gpu.get_info<info::local_mem_size>());
  value("max_work_group_size", gpu.get_info<info::max_work_group_size>());
  value("is_integrated_gpu", gpu.has(sycl::aspect::ext_oneapi_is_integrated_gpu));
  value("has_subgroup_matrix_multiply_accumulate",
        extension("cl_intel_subgroup_matrix_multiply_accumulate"));
  value("has_subgroup_2d_block_io", extension("cl_intel_subgroup_2d_block_io"));
  value("has_clustered_reduce", extension("cl_khr_subgroup_clustered_reduce"));
  value("max_mem_alloc_size", gpu.get_info<info::max_mem_alloc_size>());
  value("threads_per_engine", gpu.get_info<intel::gpu_hw_threads_per_eu>());
  const char* separator = "\"sub_group_sizes\": [";
  for (size_t size : gpu.get_info<info::sub_group_sizes>()) {
    json << std::exchange(separator, ", ") << size;
  }
  json << "]}";
  static std::string answer;
  return (answer = json.str()).c_str();
}

sycl::queue* new_queue(int index) {
  const sycl::device& gpu = gpus()[index];
  return new sycl::queue(gpu.get_platform().khr_get_default_context(), gpu,
                         sycl::property::queue::in_order());
}

void* allocate(sycl::queue* queue, size_t bytes) {
  return sycl::aligned_alloc_device(512, bytes, *queue);
}

void release(sycl::queue* queue, void* memory) { sycl::free(memory, *queue); }

int is_host(sycl::queue* queue, void* pointer) {
  return sycl::get_pointer_type(pointer, queue->get_context()) == sycl::usm::alloc::host;
}

void finish(sycl::queue* queue) { queue->wait_and_throw(); }

// Null if the runtime refuses.
Recording* begin_native_graph(sycl::queue* queue) try {
  auto* graph = new Recording(*queue, {syclex::property::graph::enable_native_recording{}});
  graph->begin_recording(*queue);
  return graph;
} catch (const sycl::exception&) {
  return nullptr;
}

Executable* end_graph(Recording* graph) {
  graph->end_recording();
  return new Executable(graph->finalize());
}

void replay(sycl::queue* queue, Executable* graph) { queue->ext_oneapi_graph(*graph); }
}
