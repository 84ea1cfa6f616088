// The state of one hardware thread, which runs one sub-group.
#pragma once

#include <cstring>

#include "launch.hpp"

namespace simulator {

// All register files lie in one array, so that an operand is an offset into it. The spare room
// takes what is written to `null`.
inline constexpr int kAccumulatorsAt = 256 * 64, kFlagsAt = kAccumulatorsAt + 16 * 64;
inline constexpr int kControlAt = kFlagsAt + 64, kNullAt = kControlAt + 64;
inline constexpr int kRegisterFileBytes = kNullAt + 1024;

template <class T>
T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
void store(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

inline u32 low_bits(int count) { return u32((u64(1) << count) - 1); }

enum class Status { running, at_dpas, at_barrier, ended };

struct Thread {
  alignas(64) u8 registers[kRegisterFileBytes];
  int next;                   // the instruction to execute
  u32 active;                 // lanes that have not branched away
  int waiting_at[kMaxLanes];  // for the others, the instruction at which they rejoin
  Status status;
  bool signalled;  // it has signalled a barrier and not yet waited for it
  // The result of a chained dpas, which is still in the systolic array.
  u8 in_flight[8 * 64];
  int in_flight_bytes, in_flight_to;
  u8 shared_rows[8 * 32];  // the A of a dpasw

  const Program* program;
  const Launch* launch;
  std::vector<u8>* local_memory;
  const Tensor* last_tensor;  // most accesses fall into the same tensor as the one before
  ThreadTrace* trace;         // or null

  // The bits of a flag register that belong to an instruction's lanes.
  u32 flag(const Instruction& in, int number) const {
    return load<u32>(registers + kFlagsAt + 2 * number) >> in.first_lane;
  }

  void set_flag(const Instruction& in, u32 values, u32 lanes) {
    u8* const at = registers + kFlagsAt + 2 * in.condition_flag;
    store(at, (load<u32>(at) & ~(lanes << in.first_lane)) | (values & lanes) << in.first_lane);
  }

  u32 unmasked(const Instruction& in) const {
    return (in.no_mask ? ~0u : active >> in.first_lane) & low_bits(in.lanes);
  }

  u32 predicate(const Instruction& in) const {
    return in.predicate < 0 ? ~0u : flag(in, in.predicate) ^ (in.inverted ? ~0u : 0);
  }

  u32 enabled(const Instruction& in) const { return unmasked(in) & predicate(in); }
  u32 control() const { return load<u32>(registers + kControlAt); }
};

// Each of these chooses Instruction::execute, and throws a Fault for a form that it lacks.
void link_alu(Instruction& in);
void link_dpas(Instruction& in, const Program& program);
void link_send(Instruction& in);

// Executes a dpas in both threads of a fused pair.
void execute_together(const Instruction& in, Thread& first, Thread& second);

// Makes the host round as the thread's control register says.
void apply_rounding_mode(const Thread& thread);

}  // namespace simulator
