// A kernel's machine code, as assembly.py reads it from ocloc's disassembly.
//
// The semantics in this directory follow Intel's documents: `documentation/visa` and the
// assembler's message decoder in intel-graphics-compiler. Nothing here is taken from csrc/xe, so
// that a kernel which misreads an instruction gives a wrong result.
#pragma once

#include <array>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <vector>

namespace simulator {

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using i32 = int32_t;
using i64 = int64_t;

inline constexpr int kMaxLanes = 32;

template <class Visit>
void for_each_bit(u32 bits, Visit visit) {
  for (; bits; bits &= bits - 1) visit(__builtin_ctz(bits));
}

// What a card would answer with a wrong result, a page fault or a hang.
struct Fault : std::runtime_error {
  using runtime_error::runtime_error;
};

// The assembler's names: unsigned and signed bytes, words, dwords and qwords; half, bfloat, float.
enum class Type { ub, b, uw, w, ud, d, uq, q, hf, bf, f };

inline int size_of(Type type) {
  constexpr int kSizes[] = {1, 1, 2, 2, 4, 4, 8, 8, 2, 2, 4};
  return kSizes[int(type)];
}
inline bool is_float(Type type) { return type >= Type::hf; }
inline bool is_signed(Type type) { return is_float(type) || int(type) % 2 == 1; }

enum class File { null, general, accumulator, flag, control, immediate };

struct Operand {
  File file = File::null;
  Type type = Type::ud;
  int number = 0, element = 0;  // r12.3 is element 3 of register 12
  // Lane i is element i / width * vertical + i % width * horizontal.
  int vertical = 0, width = 1, horizontal = 0;
  bool negated = false, absolute = false;
  std::array<u8, 16> immediate{};

  // The rest is derived when the program is linked.
  int offset = 0;                             // in bytes, within Thread::registers
  std::array<u16, kMaxLanes> lane_offsets{};  // in bytes, from `offset`
  void (*read)(const Operand&, const u8* from, void* lanes) = nullptr;
  void (*write)(const Operand&, u8* to, const void* lanes, u32 enabled) = nullptr;
};

enum class Opcode {
  // clang-format off
  mov, sel, csel, cmp, add, add3, addc, subb, mul, mad, mach, macl, dp4a, rndz,
  not_, and_, or_, xor_, bfn, bfrev, shl, shr, asr, rol,
  math_inv, math_exp, math_log, math_rsqt,
  dpas, send, jmpi, goto_, join, nop, sync_bar,
  // clang-format on
};
inline bool is_math(Opcode op) { return op >= Opcode::math_inv && op <= Opcode::math_rsqt; }

enum class Condition { none, eq, ne, lt, le, gt, ge };

enum class Access {
  load,
  store,
  load_2d,
  store_2d,
  atomic_iinc,
  atomic_iadd,
  atomic_or,
  fence,
  barrier,
  end
};
inline bool is_atomic(Access access) {
  return access >= Access::atomic_iinc && access <= Access::atomic_or;
}
inline bool is_load(Access access) { return access == Access::load || access == Access::load_2d; }

enum class Space { none, global, local, payload };

// What a `send` asks of memory or of the thread gateway.
struct Message {
  Access access = Access::fence;
  Space space = Space::none;
  int element_bytes = 4;           // in memory
  int slot_bytes = 4;              // in a register, where bytes and words are widened to dwords
  int vector = 1;                  // elements at each address
  bool transposed = false;         // a block from one address; or, in 2D, columns for rows
  bool vnni = false;               // 2D: the rows that share a dword are interleaved
  bool skips_l1 = false;           // its cache control leaves no copy in L1
  int address_element = 0;         // the dword of the first source at which addresses start
  int offset = 0, row_offset = 0;  // added to the address; in 2D, to x and to y
  int data_registers = 0;          // that the message returns or carries
};

// The in-order pipes that a distance mark can name. kOwn is the instruction's own.
enum Pipe { kFloat, kInteger, kMath, kAll, kOwn };

// The compiler's scoreboard marks. The interpreter ignores them, and the cycle model obeys them.
struct Marks {
  int distance = 0;  // {I@2} waits for the second last instruction of the integer pipe
  int pipe = kOwn;
  int token = -1;         // {$3} is held until this instruction completes
  u32 await_results = 0;  // {$3.dst} and sync.allwr, as a set of tokens
  u32 await_sources = 0;  // {$3.src} and sync.allrd
};

struct Thread;

struct Instruction {
  std::string mnemonic;
  int line = 0;  // of the disassembly
  int lanes = 1, first_lane = 0;
  bool no_mask = false;  // (W): it runs in lanes that have branched away too
  int predicate = -1;    // a 16-bit flag register; f1.0 is number 2
  bool inverted = false;
  Condition condition = Condition::none;
  int condition_flag = 0;
  bool writes_accumulator = false;  // {AccWrEn}
  bool chained = false;             // {Atomic}: the next dpas issues right behind this one
  bool wide = false;                // a dpasw, whose A comes from both threads of a pair
  int function = 0;                 // bfn's truth table, or the rows of a dpas
  // Branches hold indices of instructions. Lanes that take a goto wait at `rejoin` (UIP), and a
  // thread with no lane left goes on at `jump` (JIP).
  int jump = -1, rejoin = -1;
  Operand destination;
  std::vector<Operand> sources;
  Message message;
  Marks marks;

  // The rest is derived when the program is linked.
  Opcode opcode = Opcode::nop;
  void (*execute)(const Instruction&, Thread&) = nullptr;  // null for control flow
};

struct Program {
  std::string kernel, listing;  // its name, and the path of its disassembly
  int simd, register_bytes, registers;
  std::vector<Instruction> instructions;

  // Links the instructions, and throws a Fault for one that the interpreter does not know.
  Program(std::string kernel, std::string listing, int simd, int register_bytes, int registers,
          std::vector<Instruction> instructions);

  Fault fault(const Instruction& at, const std::string& problem) const;
};

}  // namespace simulator
