// Runs work-groups: the dispatch of threads, control flow and barriers.
//
// The threads of a work-group take turns, each as far as its next barrier. A missing barrier thus
// shows, because the first thread reads local memory that the others have not yet written. With
// EU fusion, the two threads of a pair also wait for each other at each dpas.

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <future>
#include <thread>

#include "thread.hpp"

namespace simulator {
namespace {

// Registers and local memory start as this, which is NaN in every float type.
constexpr u8 kPoison = 0xff;

// r0 is the thread's header and r1 the inline part of the payload. The kernel's own prologue loads
// the rest, from the offset in r0.0.
void dispatch(Thread& thread, int group, int index) {
  const Program& program = *thread.program;
  const Launch& launch = *thread.launch;
  std::memset(thread.registers, kPoison, program.registers * program.register_bytes);
  std::memset(thread.registers + kAccumulatorsAt, kPoison, kControlAt - kAccumulatorsAt);
  store<u32>(thread.registers + kControlAt, 0);
  u32 header[16] = {};
  header[1] = group % launch.grid[0];
  header[2] = index | launch.threads << 24;
  header[6] = group / launch.grid[0] % launch.grid[1];
  header[7] = group / launch.grid[0] / launch.grid[1];
  std::memcpy(thread.registers, header, program.register_bytes);
  std::memcpy(thread.registers + program.register_bytes, launch.payload.data(),
              launch.inline_bytes);
  thread.next = 0;
  thread.active = low_bits(program.simd);
  thread.status = Status::running;
  thread.signalled = false;
  thread.in_flight_bytes = thread.in_flight_to = 0;
  thread.last_tensor = nullptr;
}

void park(Thread& thread, u32 lanes, int at) {
  for_each_bit(lanes, [&](int lane) { thread.waiting_at[lane] = at; });
  thread.active &= ~lanes;
}

void rejoin(Thread& thread, int at) {
  for_each_bit(~thread.active & low_bits(thread.program->simd), [&](int lane) {
    if (thread.waiting_at[lane] == at) thread.active |= 1u << lane;
  });
}

void branch(const Instruction& in, Thread& thread) {
  const int here = thread.next - 1;
  switch (in.opcode) {
    case Opcode::jmpi:
      if (thread.predicate(in) & 1) thread.next = in.jump;
      return;
    case Opcode::goto_:
      if (in.rejoin > here) {
        park(thread, thread.enabled(in), in.rejoin);
      } else if (thread.enabled(in)) {
        // A loop goes round while any lane takes it. The others wait behind it.
        park(thread, thread.active & ~thread.enabled(in), here + 1);
        thread.next = in.rejoin;
      } else {
        rejoin(thread, here + 1);
      }
      break;
    case Opcode::join: rejoin(thread, here); break;
    case Opcode::sync_bar:
      if (!thread.signalled) throw Fault("mismatched barrier: it is awaited without a signal");
      if (thread.active != low_bits(thread.program->simd)) {
        throw Fault("mismatched barrier: only some lanes of a sub-group reach it");
      }
      thread.status = Status::at_barrier;
      return;
    default: return;
  }
  if (!thread.active) thread.next = in.jump;
}

const Instruction& last_executed(const Thread& thread) {
  return thread.program->instructions[thread.next - 1];
}

void resume(Thread& thread) {
  const std::vector<Instruction>& code = thread.program->instructions;
  apply_rounding_mode(thread);
  try {
    while (thread.status == Status::running) {
      if (thread.trace) thread.trace->instructions.push_back(thread.next);
      const Instruction& in = code.at(thread.next++);
      if (in.opcode == Opcode::dpas && thread.launch->fused) thread.status = Status::at_dpas;
      else if (in.execute) in.execute(in, thread);
      else branch(in, thread);
    }
  } catch (const Fault& problem) {
    throw thread.program->fault(last_executed(thread), problem.what());
  }
}

// Runs a fused pair as far as its next barrier. The last of an odd number of threads has no
// partner.
void resume(Thread& first, Thread* second) {
  for (;; first.status = second->status = Status::running) {
    resume(first);
    if (second) resume(*second);
    const Thread* const waiting = first.status == Status::at_dpas ? &first : second;
    if (!waiting || waiting->status != Status::at_dpas) return;
    try {
      if (!second || first.next != second->next) {
        throw Fault("a dpas runs in only one thread of a fused pair");
      }
      execute_together(last_executed(first), first, *second);
    } catch (const Fault& problem) {
      throw first.program->fault(last_executed(*waiting), problem.what());
    }
  }
}

// Returns whether the threads go on. Either all have ended, or all wait at one barrier.
bool pass_barrier(std::vector<Thread>& threads) {
  const auto waits = [](const Thread& thread) { return thread.status == Status::at_barrier; };
  const auto first = std::find_if(threads.begin(), threads.end(), waits);
  if (first == threads.end()) return false;
  for (Thread& thread : threads) {
    if (thread.next != first->next) {
      throw first->program->fault(
          last_executed(*first),
          "mismatched barrier: sub-group " + std::to_string(first - threads.begin()) +
              " waits here, but sub-group " + std::to_string(&thread - threads.data()) +
              (waits(thread) ? " waits at line " : " has ended at line ") +
              std::to_string(last_executed(thread).line));
    }
    thread.status = Status::running;
    thread.signalled = false;
  }
  return true;
}

void run_groups(const Program& program, const Launch& launch, const std::vector<int>& groups,
                Trace* trace) {
  std::atomic<size_t> taken = 0;
  const auto work = [&] {
    struct Guard {
      std::atomic<size_t>& taken;
      size_t all;
      // After a fault the other workers stop too, and the host gets its rounding mode back.
      ~Guard() { taken = all, std::fesetround(FE_TONEAREST); }
    } guard{taken, groups.size()};
    std::vector<Thread> threads(launch.threads);
    std::vector<u8> local_memory;
    for (size_t i; (i = taken++) < groups.size();) {
      local_memory.assign(launch.local_bytes, kPoison);
      for (int t = 0; t < launch.threads; ++t) {
        Thread& thread = threads[t];
        thread.program = &program;
        thread.launch = &launch;
        thread.local_memory = &local_memory;
        thread.trace = trace ? &trace->groups[i][t] : nullptr;
        dispatch(thread, groups[i], t);
      }
      do {
        for (int t = 0; t < launch.threads; t += 2) {
          resume(threads[t], t + 1 < launch.threads ? &threads[t + 1] : nullptr);
        }
      } while (pass_barrier(threads));
    }
  };
  std::vector<std::future<void>> others;
  const size_t workers = std::min<size_t>(std::thread::hardware_concurrency(), groups.size());
  while (others.size() + 1 < workers) others.push_back(std::async(std::launch::async, work));
  work();
  for (auto& other : others) other.get();
}

}  // namespace

void run(const Program& program, const Launch& launch, const std::vector<int>& groups) {
  run_groups(program, launch, groups, nullptr);
}

Trace trace(const Program& program, const Launch& launch, const std::vector<int>& groups) {
  Trace result;
  result.groups.assign(groups.size(), std::vector<ThreadTrace>(launch.threads));
  run_groups(program, launch, groups, &result);
  for (const Tensor& tensor : launch.tensors) {
    result.tensor_lines.push_back((tensor.end + kLineBytes - 1) / kLineBytes -
                                  tensor.begin / kLineBytes);
  }
  return result;
}

}  // namespace simulator
