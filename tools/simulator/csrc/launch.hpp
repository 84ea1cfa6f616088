// One launch of a kernel, and the trace of what its threads did.
#pragma once

#include "program.hpp"

namespace simulator {

// Memory that the launch may touch. Addresses are the host's own.
struct Tensor {
  std::string name;
  u64 begin, end;
  bool drops_stores;  // an estimate runs only some work-groups, and must not leave half a result
};

struct Launch {
  std::array<int, 3> grid;  // in work-groups
  int threads;              // hardware threads, which are sub-groups, in each
  bool fused;               // EU fusion: threads 2i and 2i + 1 execute each dpas together
  int local_bytes;
  // What the driver places in memory: the arguments, and then each thread's local ids.
  std::vector<u8> payload;
  int inline_bytes;  // the start of the payload, which arrives in r1 instead
  std::vector<Tensor> tensors;
};

// A trace names a 64-byte line by its tensor and its index there, so it does not depend on where
// the host allocated. Local memory and the payload count as tensor kNoTensor.
inline constexpr int kLineBytes = 64, kLineBits = 40;
inline constexpr u64 kNoTensor = 0xffff;

struct ThreadTrace {
  std::vector<u32> instructions;  // their indices, in the order of execution
  std::vector<u16> line_counts;   // of each `send` among them
  std::vector<u64> lines;
};

struct Trace {
  std::vector<std::vector<ThreadTrace>> groups;
  std::vector<u64> tensor_lines;  // the size of each tensor
};

// Runs the work-groups with these indices, on all the host's cores.
void run(const Program& program, const Launch& launch, const std::vector<int>& groups);
Trace trace(const Program& program, const Launch& launch, const std::vector<int>& groups);

}  // namespace simulator
