// The Python module. Structs are filled field by field, under their names here.

#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "launcher/arguments.hpp"
#include "timing.hpp"

namespace nb = nanobind;
using namespace simulator;

#define FIELD(name) .def_rw(#name, &Bound::name)
#define VALUE(name) .value(#name, Bound::name)

namespace {

// A struct that Python constructs from keyword arguments, one for each field that it sets.
template <class T>
nb::class_<T> record(nb::module_& module, const char* name) {
  return nb::class_<T>(module, name)
      .def("__init__", [](nb::pointer_and_handle<T> self, nb::kwargs fields) {
        new (self.p) T{};
        nb::inst_mark_ready(self.h);
        for (auto [field, value] : fields) nb::setattr(self.h, field, value);
      });
}

// clang-format off
void bind_program(nb::module_& module) {
  {
    using Bound = Type;
    nb::enum_<Bound>(module, "Type") VALUE(ub) VALUE(b) VALUE(uw) VALUE(w) VALUE(ud) VALUE(d)
        VALUE(uq) VALUE(q) VALUE(hf) VALUE(bf) VALUE(f);
  } {
    using Bound = File;
    nb::enum_<Bound>(module, "File") VALUE(null) VALUE(general) VALUE(accumulator) VALUE(flag)
        VALUE(control) VALUE(immediate);
  } {
    using Bound = Condition;
    nb::enum_<Bound>(module, "Condition") VALUE(eq) VALUE(ne) VALUE(lt) VALUE(le) VALUE(gt) VALUE(ge);
  } {
    using Bound = Access;
    nb::enum_<Bound>(module, "Access") VALUE(load) VALUE(store) VALUE(load_2d) VALUE(store_2d)
        VALUE(atomic_iinc) VALUE(atomic_iadd) VALUE(atomic_or) VALUE(fence) VALUE(barrier) VALUE(end);
  } {
    using Bound = Space;
    nb::enum_<Bound>(module, "Space") VALUE(global) VALUE(local) VALUE(payload);
  } {
    using Bound = Operand;
    record<Bound>(module, "Operand") FIELD(file) FIELD(type) FIELD(number) FIELD(element)
        FIELD(vertical) FIELD(width) FIELD(horizontal) FIELD(negated) FIELD(absolute)
        FIELD(immediate);
  } {
    using Bound = Message;
    record<Bound>(module, "Message") FIELD(access) FIELD(space) FIELD(element_bytes)
        FIELD(slot_bytes) FIELD(vector) FIELD(transposed) FIELD(vnni) FIELD(address_element)
        FIELD(offset) FIELD(row_offset) FIELD(data_registers) FIELD(skips_l1);
  } {
    using Bound = Marks;
    record<Bound>(module, "Marks") FIELD(distance) FIELD(pipe) FIELD(token) FIELD(await_results)
        FIELD(await_sources);
  } {
    using Bound = Instruction;
    record<Bound>(module, "Instruction") FIELD(mnemonic) FIELD(line) FIELD(lanes) FIELD(first_lane)
        FIELD(no_mask) FIELD(predicate) FIELD(inverted) FIELD(condition) FIELD(condition_flag)
        FIELD(writes_accumulator) FIELD(chained) FIELD(wide) FIELD(function) FIELD(jump) FIELD(rejoin)
        FIELD(destination) FIELD(sources) FIELD(message) FIELD(marks);
  }
  nb::class_<Program>(module, "Program")
      .def(nb::init<std::string, std::string, int, int, int, std::vector<Instruction>>());
}

void bind_launches(nb::module_& module) {
  {
    using Bound = Tensor;
    record<Bound>(module, "Tensor") FIELD(name) FIELD(begin) FIELD(end) FIELD(drops_stores);
  } {
    using Bound = Launch;
    record<Bound>(module, "Launch") FIELD(grid) FIELD(threads) FIELD(fused) FIELD(local_bytes) FIELD(payload)
        FIELD(inline_bytes) FIELD(tensors);
  } {
    using Bound = Rates;
    record<Bound>(module, "Rates") FIELD(alu_latency) FIELD(accumulator_latency) FIELD(flag_latency)
        FIELD(math_cycles) FIELD(math_latency) FIELD(branch_latency) FIELD(barrier_latency)
        FIELD(send_read_cycles) FIELD(dispatch_cycles) FIELD(dpas_row_cycles)
        FIELD(dpas_least_cycles) FIELD(dpas_latency) FIELD(local_latency) FIELD(l1_latency)
        FIELD(l2_latency) FIELD(dram_latency) FIELD(l1_bytes) FIELD(l2_bytes)
        FIELD(sharers_wait_for_dram);
  } {
    using Bound = Slice;
    record<Bound>(module, "Slice") FIELD(cores) FIELD(engines_per_core) FIELD(resident_groups)
        FIELD(l1_size) FIELD(l2_size) FIELD(dram_bytes) FIELD(own_shares) FIELD(steady);
  } {
    using Bound = Timing;
    nb::class_<Bound>(module, "Timing") FIELD(cycles) FIELD(instructions) FIELD(busy) FIELD(waits) FIELD(cycles_before);
  } {
    using Bound = Counts;
    nb::class_<Bound>(module, "Counts") FIELD(executions) FIELD(serial_waits) FIELD(stored_to);
  } {
    using Bound = Footprint;
    nb::class_<Bound>(module, "Footprint") FIELD(size) FIELD(touched) FIELD(touched_by_each);
  }
  nb::class_<Trace>(module, "Trace");
}
// clang-format on

}  // namespace

NB_MODULE(_simulator, module) {
  nb::set_leak_warnings(false);
  nb::exception<Fault>(module, "Fault");
  bind_program(module);
  bind_launches(module);
  const nb::call_guard<nb::gil_scoped_release> unlocked;
  module.def("run", &run, unlocked);
  module.def("trace", &trace, unlocked);
  module.def("replay", &replay, unlocked);
  module.def("footprint", &footprint, unlocked);
  module.def("count", &count, unlocked);
  // The product's own packing, with its checks of every argument.
  nb::class_<arc::Signature>(module, "Signature")
      .def(nb::init<std::string, nb::list, size_t, int>())
      .def("pack", [](const arc::Signature& signature, const nb::kwargs& arguments) {
        std::byte packed[arc::Signature::kMaxBytes];
        signature.pack(packed, arguments);
        return nb::bytes(packed, signature.bytes());
      });
}
