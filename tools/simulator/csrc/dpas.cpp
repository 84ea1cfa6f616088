// dpas.8xR: D = C + A * B on the systolic array, after documentation/visa/instructions/DPAS.md.
//
// The sources are C, B and A, in that order. A register of C and of D is one of R rows, with a
// column in each lane. A is row-major, eight dwords a row. B fills eight registers, and in register
// d a lane holds the values of its column that meet dword d of a row of A.
//
// In a dpasw (DPASW.md), each thread of a fused pair supplies half of the rows of A.

#include <immintrin.h>

#include "regions.hpp"

namespace simulator {
namespace {

constexpr int kDepth = 8, kMaxRows = 8;
constexpr u32 kKeepSystolicDenormals = 1 << 30;  // in cr0; Alchemist lacks it

// `count` is a multiple of 8.
void widen(float* to, const u8* from, int count, Type type, const Thread& thread) {
  if (type == Type::hf) {
    for (int i = 0; i < count; i += 8) {
      _mm256_storeu_ps(to + i, _mm256_cvtph_ps(load<__m128i>(from + 2 * i)));
    }
    return;
  }
  const bool keep = thread.control() & kKeepSystolicDenormals;
  for (int i = 0; i < count; ++i) {
    const u32 bits = u32(load<u16>(from + 2 * i)) << 16;
    store<u32>(to + i, keep || bits & 0x7f800000 ? bits : bits & 0x80000000);
  }
}

void widen(i32* to, const u8* from, int count, Type type, const Thread&) {
  for (int i = 0; i < count; ++i) to[i] = type == Type::b ? int8_t(from[i]) : from[i];
}

// A dword holds kPacked values of A or of B.
template <class V, int kPacked, int kLanes>
void execute(const Instruction& in, Thread& thread) {
  // The specifications leave the result undefined unless the whole sub-group takes part.
  if (thread.enabled(in) != low_bits(kLanes)) throw Fault("a dpas runs in only some lanes");
  if (in.wide && !thread.launch->fused) throw Fault("a dpasw runs without EU fusion");
  const Operand &c = in.sources[0], &b = in.sources[1], &a = in.sources[2];
  const int rows = in.function;
  V left[kMaxRows][kDepth][kPacked], packed[kDepth][kLanes][kPacked],
      right[kDepth][kPacked][kLanes];
  const u8* const a_rows = in.wide ? thread.shared_rows : thread.registers + a.offset;
  widen(left[0][0], a_rows, rows * kDepth * kPacked, a.type, thread);
  widen(packed[0][0], thread.registers + b.offset, kDepth * kLanes * kPacked, b.type, thread);
  for (int d = 0; d < kDepth; ++d) {
    for (int lane = 0; lane < kLanes; ++lane) {
      for (int p = 0; p < kPacked; ++p) right[d][p][lane] = packed[d][lane][p];
    }
  }
  typedef V Row __attribute__((vector_size(32)));
  constexpr int kParts = kLanes / 8;
  Row sums[kMaxRows * kParts];
  for (int part = 0; part < rows * kParts; ++part) {
    Row sum = c.file == File::null ? Row{} : load<Row>(thread.registers + c.offset + 32 * part);
    for (int d = 0; d < kDepth; ++d) {
      Row dot = {};
      for (int p = 0; p < kPacked; ++p) {
        dot += left[part / kParts][d][p] * load<Row>(&right[d][p][part % kParts * 8]);
      }
      sum += dot;
    }
    sums[part] = sum;
  }

  // In a chain, a dpas reads its sources before the result of the one ahead of it arrives. On
  // Alchemist the compiler relies on that: it starts chains with a dummy that has the destination
  // of the next dpas, which may also be that one's source (Wa_18023229625 in SWSB_G4IR.cpp).
  std::memcpy(thread.registers + thread.in_flight_to, thread.in_flight, thread.in_flight_bytes);
  const int bytes = rows * kLanes * sizeof(V);
  thread.in_flight_to = in.destination.offset;
  thread.in_flight_bytes = in.chained ? bytes : 0;
  std::memcpy(in.chained ? thread.in_flight : thread.registers + in.destination.offset, sums,
              bytes);
}

}  // namespace

void execute_together(const Instruction& in, Thread& first, Thread& second) {
  if (in.wide) {
    constexpr int half = sizeof first.shared_rows / 2;
    std::memcpy(first.shared_rows, first.registers + in.sources[2].offset, half);
    std::memcpy(first.shared_rows + half, second.registers + in.sources[2].offset, half);
    std::memcpy(second.shared_rows, first.shared_rows, 2 * half);
  }
  for (Thread* thread : {&first, &second}) {
    apply_rounding_mode(*thread);
    in.execute(in, *thread);
  }
}

void link_dpas(Instruction& in, const Program& program) {
  const Type sums = in.destination.type, a = in.sources[2].type, b = in.sources[1].type;
  const bool halves = sums == Type::f && a == b && (a == Type::hf || a == Type::bf);
  const bool bytes = size_of(sums) == 4 && !is_float(sums) && size_of(a) == 1 && size_of(b) == 1;
  if (!(halves || bytes) || in.sources[0].type != sums || in.function > kMaxRows ||
      4 * in.lanes != program.register_bytes || (in.wide && in.function != kMaxRows)) {
    throw Fault("unknown instruction: this form of dpas");
  }
  if (in.chained && (&in == &program.instructions.back() || (&in)[1].mnemonic != "dpas")) {
    throw Fault("unknown instruction: a chain of dpas that ends in something else");
  }
  if (in.lanes == 8) in.execute = halves ? execute<float, 2, 8> : execute<i32, 4, 8>;
  else in.execute = halves ? execute<float, 2, 16> : execute<i32, 4, 16>;
}

}  // namespace simulator
