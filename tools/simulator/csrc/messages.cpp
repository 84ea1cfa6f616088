// `send`: memory accesses and the thread gateway, after documentation/visa/instructions/
// LSC_UNTYPED.md. The limits of 2D blocks are those of cl_intel_subgroup_2d_block_io.
//
// The first source holds the addresses, and the second the data of a store.

#include <algorithm>

#include "thread.hpp"

namespace simulator {
namespace {

int round_up(int value, int multiple) { return (value + multiple - 1) / multiple * multiple; }
int next_power_of_two(int value) { return value <= 1 ? 1 : 2 << (31 - __builtin_clz(value - 1)); }

const Tensor* find_tensor(Thread& thread, u64 address, int bytes) {
  const auto holds = [&](const Tensor& tensor) {
    return address >= tensor.begin && address < tensor.end && u64(bytes) <= tensor.end - address;
  };
  if (thread.last_tensor && holds(*thread.last_tensor)) return thread.last_tensor;
  const std::vector<Tensor>& tensors = thread.launch->tensors;
  const auto found = std::find_if(tensors.begin(), tensors.end(), holds);
  return thread.last_tensor = found == tensors.end() ? nullptr : &*found;
}

Fault stray_access(const Thread& thread, const Message& message, u64 address, int bytes) {
  std::string problem = std::string(is_load(message.access) ? "a load" : "a store") + " of " +
                        std::to_string(bytes) + " bytes lies outside the launch's tensors";
  const auto distance = [&](const Tensor& tensor) {
    return address < tensor.begin ? tensor.begin - address
                                  : address - std::min(address, tensor.end);
  };
  const std::vector<Tensor>& tensors = thread.launch->tensors;
  const auto nearest =
      std::min_element(tensors.begin(), tensors.end(),
                       [&](const Tensor& a, const Tensor& b) { return distance(a) < distance(b); });
  if (nearest == tensors.end()) return Fault(problem);
  return Fault(problem + ", at byte " + std::to_string(i64(address - nearest->begin)) + " of '" +
               nearest->name + "', which has " + std::to_string(nearest->end - nearest->begin));
}

void trace_lines(ThreadTrace& trace, u64 tensor, u64 offset, int bytes) {
  for (u64 line = offset / kLineBytes; line <= (offset + bytes - 1) / kLineBytes; ++line) {
    const u64 name = tensor << kLineBits | line;
    const auto end = trace.lines.end();
    if (std::find(end - trace.line_counts.back(), end, name) != end) continue;
    trace.lines.push_back(name);
    ++trace.line_counts.back();
  }
}

void trace_lines(Thread& thread, const Tensor& tensor, u64 address, int bytes) {
  if (!thread.trace) return;
  const u64 first_line = tensor.begin / kLineBytes * kLineBytes;
  trace_lines(*thread.trace, &tensor - thread.launch->tensors.data(), address - first_line, bytes);
}

// Checks an access and gives its place on the host, or null for a store that is to be dropped.
u8* resolve(Thread& thread, const Message& message, u64 address, int bytes) {
  if (message.space == Space::global) {
    const Tensor* tensor = find_tensor(thread, address, bytes);
    if (!tensor) throw stray_access(thread, message, address, bytes);
    trace_lines(thread, *tensor, address, bytes);
    return tensor->drops_stores && !is_load(message.access) ? nullptr
                                                            : reinterpret_cast<u8*>(address);
  }
  const Launch& launch = *thread.launch;
  const bool local = message.space == Space::local;
  // The compiler sets this bit to tell a local pointer from null, and the hardware ignores it.
  if (local) address &= ~u64(0x10000000);
  const u64 size = local ? launch.local_bytes : launch.payload.size() - launch.inline_bytes;
  if (address + bytes > size) {
    throw Fault("an access of " + std::to_string(bytes) + " bytes at " + std::to_string(address) +
                " lies outside the " + std::to_string(size) + " bytes of " +
                (local ? "local memory" : "the payload"));
  }
  if (thread.trace) trace_lines(*thread.trace, kNoTensor, address, bytes);
  if (local) return thread.local_memory->data() + address;
  return const_cast<u8*>(launch.payload.data()) + launch.inline_bytes + address;
}

void copy_element(u8* to, const u8* from, int bytes) {
  if (bytes == 4) store(to, load<u32>(from));
  else if (bytes == 2) store(to, load<u16>(from));
  else std::memcpy(to, from, bytes);
}

// One lane's atomic operation. `before`, unless it is null, gets the old value.
template <class Word>
void update(Access access, u8* memory, const u8* operand, u8* before) {
  Word* const word = reinterpret_cast<Word*>(memory);
  const Word value = access == Access::atomic_iinc ? 1 : load<Word>(operand);
  const Word old = access == Access::atomic_or ? __atomic_fetch_or(word, value, __ATOMIC_RELAXED)
                                               : __atomic_fetch_add(word, value, __ATOMIC_RELAXED);
  if (before) store(before, old);
}

// A gather or scatter has an address a lane, and each element of the vector has registers of its
// own. A block access has one address, and its elements follow each other.
void access_vectors(const Instruction& in, Thread& thread) {
  const Message& message = in.message;
  const bool loads = message.access == Access::load;
  const bool prefetch = loads && in.destination.file == File::null;
  const int size = message.element_bytes, bytes = size * message.vector;
  const int pitch = round_up(in.lanes * message.slot_bytes, thread.program->register_bytes);
  u8* const data = thread.registers + (loads ? in.destination : in.sources[1]).offset;

  // A load may overwrite its own addresses.
  u64 addresses[kMaxLanes];
  const u8* const given = thread.registers + in.sources[0].offset + 4 * message.address_element;
  for (int lane = 0; lane < in.lanes; ++lane) {
    addresses[lane] = message.space == Space::global
                          ? load<u64>(given + 8 * lane) + message.offset
                          : u32(load<u32>(given + 4 * lane) + message.offset);
  }
  for_each_bit(message.transposed ? thread.enabled(in) & 1 : thread.enabled(in), [&](int lane) {
    const u64 address = addresses[lane];
    if (prefetch && !find_tensor(thread, address, bytes)) return;
    if (address & (size - 1)) {
      throw Fault(std::string(message.transposed ? "a block access" : "an access") +
                  " is misaligned: its address is not a multiple of " + std::to_string(size));
    }
    u8* const memory = resolve(thread, message, address, bytes);
    if (!memory || prefetch) return;
    u8* const slot = data + lane * message.slot_bytes;
    if (is_atomic(message.access)) {
      const bool returns = in.destination.file != File::null;
      u8* const before = returns ? thread.registers + in.destination.offset + lane * size : nullptr;
      if (size == 8) update<u64>(message.access, memory, slot, before);
      else update<u32>(message.access, memory, slot, before);
    } else if (message.transposed) {
      std::memcpy(loads ? data : memory, loads ? memory : data, bytes);
    } else {
      for (int v = 0; v < message.vector; ++v) {
        if (loads && size < 4) store<u32>(slot + v * pitch, 0);
        if (loads) copy_element(slot + v * pitch, memory + v * size, size);
        else copy_element(memory + v * size, slot + v * pitch, size);
      }
    }
  });
}

// The header of a 2D block access. It stores each size less one.
struct Block2d {
  u64 base;
  i64 surface_bytes, surface_rows, pitch;
  int x, y;  // in elements and rows
  int width, height, count;

  Block2d(const u8* header, const Message& message)
      : base(load<u64>(header)),
        surface_bytes(i64(load<u32>(header + 8)) + 1),
        surface_rows(i64(load<u32>(header + 12)) + 1),
        pitch(i64(load<u32>(header + 16)) + 1),
        x(load<i32>(header + 20) + message.offset),
        y(load<i32>(header + 24) + message.row_offset),
        width(header[28] + 1),
        height(header[29] + 1),
        count((header[30] & 15) + 1) {
    const auto require = [](bool holds, const char* rule) {
      if (!holds) throw Fault(std::string("a 2D block access is misaligned: ") + rule);
    };
    require(base % 64 == 0, "its base must be a multiple of 64");
    require(surface_bytes >= 64 && surface_bytes <= 1 << 24 && surface_bytes % 4 == 0,
            "its surface must be 64 to 2^24 bytes wide, in multiples of 4");
    require(surface_rows <= 1 << 24, "its surface must have 1 to 2^24 rows");
    require(pitch >= surface_bytes && pitch % 16 == 0,
            "its pitch must be a multiple of 16, and no less than its width");
    require(x * message.element_bytes % 4 == 0, "it must start on a multiple of 4 bytes");
  }
};

// Moves `count` blocks that lie side by side. Outside the surface, a load gives zeros and a store
// does nothing. In registers, rows are padded to a power of two and blocks to whole registers.
void access_2d(const Instruction& in, Thread& thread) {
  if (!thread.enabled(in)) return;
  const Message& message = in.message;
  const Block2d block(thread.registers + in.sources[0].offset, message);
  const bool loads = message.access == Access::load_2d;
  const bool prefetch = loads && in.destination.file == File::null;
  const int size = message.element_bytes, register_bytes = thread.program->register_bytes;
  const int interleaved = message.vnni ? 4 / size : 1;
  const int row_length = next_power_of_two(message.transposed ? block.height : block.width);
  const int rows = message.transposed ? block.width : round_up(block.height, interleaved);
  const int block_bytes = round_up(rows * row_length * size, register_bytes);
  u8* const data = thread.registers + (loads ? in.destination : in.sources[1]).offset;
  if (!prefetch && block.count * block_bytes > message.data_registers * register_bytes) {
    throw Fault("a 2D block does not fit the registers of its message");
  }
  if (loads && !prefetch) std::memset(data, 0, block.count * block_bytes);

  const int step = size * (message.transposed ? row_length : interleaved);  // between columns
  for (int b = 0; b < block.count; ++b) {
    const i64 left = block.x + b * block.width, first = std::max<i64>(left, 0);
    const int columns = std::min(left + block.width, block.surface_bytes / size) - first;
    for (int row = 0; row < block.height && columns > 0; ++row) {
      if (block.y + row < 0 || block.y + row >= block.surface_rows) continue;
      const u64 address = block.base + (block.y + row) * block.pitch + first * size;
      if (prefetch && !find_tensor(thread, address, columns * size)) continue;
      u8* const memory = resolve(thread, message, address, columns * size);
      if (!memory || prefetch) continue;
      const int start = message.transposed
                            ? row
                            : row / interleaved * interleaved * row_length + row % interleaved;
      u8* const slots = data + b * block_bytes + start * size + (first - left) * step;
      if (step == size) {
        std::memcpy(loads ? slots : memory, loads ? memory : slots, columns * size);
        continue;
      }
      for (int i = 0; i < columns; ++i) copy_element(slots + i * step, memory + i * size, size);
    }
  }
}

// Bytes 10 and 11 of the message count the threads that signal and that wait.
void signal_barrier(const Instruction& in, Thread& thread) {
  const u8* const header = thread.registers + in.sources[0].offset;
  if (thread.signalled) throw Fault("mismatched barrier: it is signalled twice without a wait");
  if (header[10] != thread.launch->threads || header[11] != thread.launch->threads) {
    throw Fault("mismatched barrier: it does not count all the work-group's threads");
  }
  thread.signalled = true;
}

void execute(const Instruction& in, Thread& thread) {
  if (thread.trace) thread.trace->line_counts.push_back(0);
  switch (in.message.access) {
    case Access::load_2d:
    case Access::store_2d: return access_2d(in, thread);
    case Access::fence: return;  // threads take turns, so every store is visible at once
    case Access::barrier: return signal_barrier(in, thread);
    case Access::end: thread.status = Status::ended; return;
    default: return access_vectors(in, thread);
  }
}

}  // namespace

void link_send(Instruction& in) {
  const Message& message = in.message;
  if ((is_atomic(message.access) && message.element_bytes < 4) ||
      (message.access == Access::store_2d && (message.transposed || message.vnni)) ||
      (message.transposed && message.vnni)) {
    throw Fault("unknown instruction: this form of message");
  }
  in.execute = execute;
}

}  // namespace simulator
