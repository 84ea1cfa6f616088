// How the step kernels hold a recurrent state in registers.
#pragma once

#include "gdn/journal.hpp"

namespace arc {

// A sub-group's kCount rows of a value head's state. A team of C::kTeamLanes lanes keeps C::kPasses
// of them, each of at most C::kKeyDims values.
//
// A 16-bit state stays packed between tokens, each run of four values in its first two floats. So
// each token starts from the rounded state, and results do not depend on the step's length.
template <class Kernel, class C>
struct StateRows {
  static constexpr int kRuns = C::kKeyDims / (4 * C::kTeamLanes);  // for each lane and row
  static constexpr int kTeams = kSubgroupSize / C::kTeamLanes;
  static constexpr int kCount = kTeams * C::kPasses;
  static_assert(8 % kCount == 0);

  int row;
  int at;  // the offset of the first row in a page
  f32 state[C::kPasses][kRuns][4];

  static XE_FN int row_of_pass(int pass) { return pass * kTeams + u32(lane()) / C::kTeamLanes; }
  static XE_FN int dim_of(int run) {
    return 4 * (run * C::kTeamLanes + u32(lane()) % C::kTeamLanes);
  }
  static XE_FN bool is_leader() { return dim_of(0) == 0; }  // of its team

  // Calls visit(values, address) for each run of four state values that this lane holds. A Run is
  // four values as they are stored. kWhole says that key_size is C::kKeyDims.
  template <class Run, bool kWhole = false, class Visit>
  XE_FN void for_each_run(const Kernel& k, int page, Visit visit) {
    const auto base = reinterpret_cast<Out<Run>>(StatePage(k, page).base);
    XE_UNROLL for (int p = 0; p < C::kPasses; ++p) {
      const Out<Run> start = base + u32(at + row_of_pass(p) * k.key_size + dim_of(0)) / 4;
      XE_UNROLL for (int run = 0; run < kRuns; ++run) {
        if (kWhole || dim_of(run) < k.key_size) visit(state[p][run], start + run * C::kTeamLanes);
      }
    }
  }

  template <bool kWhole>
  XE_FN void load_runs(const Kernel& k, int page) {
    if (k.wide_states) {
      for_each_run<Words, kWhole>(k, page, [](f32 (&values)[4], Out<Words> from) {
        const Words words = load_words(from);
        XE_UNROLL for (int j = 0; j < 4; ++j) values[j] = bit_cast<f32>(words.word[j]);
      });
    } else {
      for_each_run<u64, kWhole>(k, page, [](f32 (&values)[4], Out<u64> from) {
        const u64 run = *from;
        values[0] = bit_cast<f32>(u32(run)), values[1] = bit_cast<f32>(u32(run >> 32));
      });
    }
  }

  // Starts loading the rows from `row` on. Nothing here uses the values, so the loads overlap with
  // what follows. The rows count on through `heads` adjacent heads.
  static XE_FN StateRows load(const Kernel& k, int value_head, const Sequence& sequence, int row,
                              int heads = 1) {
    StateRows rows = {row, (value_head * k.value_size + row) * k.key_size};
    if (row >= heads * k.value_size || sequence.source < 0) return rows;
    // Intel's compiler waits for a conditional load before it issues the next.
    if (k.key_size == C::kKeyDims) rows.template load_runs<true>(k, sequence.source);
    else rows.template load_runs<false>(k, sequence.source);
    return rows;
  }

  XE_FN void store(const Kernel& k, int page) {
    if (k.wide_states) {
      for_each_run<Words>(k, page, [](f32 (&values)[4], Out<Words> to) {
        Words words;
        XE_UNROLL for (int j = 0; j < 4; ++j) words.word[j] = bit_cast<u32>(values[j]);
        store_words(to, words);
      });
    } else {
      for_each_run<u64>(k, page, [](f32 (&values)[4], Out<u64> to) {
        *to = bit_cast<u32>(values[0]) | u64(bit_cast<u32>(values[1])) << 32;
      });
    }
  }

  // Stores the packed rows in each page that keeps the state after token t.
  XE_FN void keep(const Kernel& k, const ShortSequence& sequence, int t) {
    constexpr int kReach = Kernel::kEntries > 0;  // one token stores only in its own column
    _Pragma("unroll 1") for (int offset = -kReach; offset <= kReach; ++offset) {
      if (t != sequence.token_of(offset)) continue;
      if (const int page = sequence.pages[offset]; page > 0) store(k, page);
    }
  }

  template <class Stored>
  XE_FN void unpack_as() {
    XE_UNROLL for (int i = 0; i < C::kPasses * kRuns; ++i) {
      f32 (&run)[4] = state[i / kRuns][i % kRuns];
      const u32 low = bit_cast<u32>(run[0]), high = bit_cast<u32>(run[1]);
      run[0] = low_of<Stored>(low), run[1] = high_of<Stored>(low);
      run[2] = low_of<Stored>(high), run[3] = high_of<Stored>(high);
    }
  }

  template <class Stored>
  XE_FN void pack_as() {
    XE_UNROLL for (int i = 0; i < C::kPasses * kRuns; ++i) {
      f32 (&run)[4] = state[i / kRuns][i % kRuns];
      run[0] = bit_cast<f32>(pack_pair<Stored>(run[0], run[1]));
      run[1] = bit_cast<f32>(pack_pair<Stored>(run[2], run[3]));
    }
  }

  XE_FN void unpack(const Kernel& k) {
    if (k.wide_states) return;
    if (k.f16_states) unpack_as<f16>();
    else unpack_as<bf16>();
  }

  XE_FN void pack(const Kernel& k) {
    if (k.wide_states) return;
    if (k.f16_states) pack_as<f16>();
    else pack_as<bf16>();
  }

  // Applies a journal's first entries to these rows, exactly as the step that wrote them did.
  template <class Entries>
  XE_FN void redo(const Kernel& k, Local<Entries> journal, int entries) {
    _Pragma("unroll 1") for (int e = 0; e < entries; ++e) {
      unpack(k);
      const f32 decay = journal->decays[e];
      XE_UNROLL for (int p = 0; p < C::kPasses; ++p) {
        // Only the lane that will overwrite a correction reads it.
        const f32 delta = sum_of_lanes<C::kTeamLanes>(
            is_leader() ? journal->corrections[e][row + row_of_pass(p)] : 0.f);
        XE_UNROLL for (int i = 0; i < 4 * kRuns; ++i) {
          f32& value = state[p][i / 4][i % 4];
          value = xe::fma(delta, journal->keys[e][dim_of(i / 4) + i % 4], value * decay);
        }
      }
      pack(k);
    }
  }
};

}  // namespace arc
