// How a short step can be undone when some of its tokens are drafts, without storing a state for
// each.
//
// Such a step stores the state after its first token, which is never a draft, in the column after
// its own. For each later token it adds an entry to a journal in the columns after that: the key k,
// the correction d and the decay of S = decay S + d k^T. The next step loads that state and redoes
// the entries of the accepted tokens, with the same roundings. So verifying drafts reads a state
// once and writes it once, as a plain decode does.
//
// A value head's entries take the place of its state in the journal's pages, in fp32. The conv
// state beside the stored state has one more row for each entry.
#pragma once

#include "gdn/sequence.hpp"

namespace arc {

// A sequence of the step kernel, with what it reads from the last journal and keeps for the next.
struct ShortSequence : Sequence {
  In<i32> old_journal;  // the page table from the last journal's first column on
  int redone = 0;       // entries of that journal whose tokens were accepted
  bool keeps_journal = false;
  bool keeps_last = true;  // whether the state after the last token is stored

  template <class Kernel>
  XE_FN ShortSequence(const Kernel& k, int row) : Sequence(k, row) {
    if (Kernel::kEntries == 0 || !k.journals) return;
    old_journal = k.page_table + row * k.table_stride + k.sources[row] + 1;
    redone = source < 0 ? 0 : k.journals[2 * row];
    keeps_journal = k.journals[2 * row + 1];
    keeps_last = !keeps_journal || (k.page_tokens && u32(k.kv_lens[row]) % u32(k.page_tokens) == 0);
  }

  // The token after which the state goes to pages[offset], for an offset from -1 to 1. It is
  // negative for none.
  XE_FN int token_of(int offset) const {
    if (offset < 0) return boundary;
    return offset == 0 ? (keeps_last ? length - 1 : -1) : (keeps_journal ? 0 : -1);
  }
};

// The entries of a value head's journal, in SLM.
template <int kEntries, int kKeyDims>
struct alignas(16) JournalEntries {
  f32 keys[kEntries][kKeyDims], corrections[kEntries][kHead], decays[kEntries];
};
template <int kKeyDims>
struct JournalEntries<0, kKeyDims> {};

// Where one value head's journal lies in its pages. Its keys have at most kKeyDims values.
template <class Kernel, int kKeyDims>
struct Journal {
  const Kernel& k;
  int value_head;

  // Returns the address of an entry: key_size values of the key, value_size of the correction, and
  // the decay.
  XE_FN Out<f32> entry(In<i32> pages, u32 index) const {
    const u32 per_page = k.page_entries, column = index / per_page;
    const u32 head_words = k.value_size * k.key_size >> !k.wide_states;
    const auto base = static_cast<Out<u8>>(k.states) + pages[column] * k.state_page_bytes;
    return reinterpret_cast<Out<f32>>(base) +
           (value_head * head_words +
            (index - column * per_page) * (k.key_size + k.value_size + 1));
  }

  // Loads the entries to redo. Each sub-group takes one at a time, the last ones first, since they
  // have no convolution to do.
  XE_FN void load(Local<JournalEntries<Kernel::kEntries, kKeyDims>> to,
                  const ShortSequence& sequence) const {
    constexpr int kLaneDims = kKeyDims / kSubgroupSize;
    const int first = subgroup_count() - 1 - subgroup_id();
    _Pragma("unroll 1") for (int e = first; e < sequence.redone; e += subgroup_count()) {
      const In<f32> from = entry(sequence.old_journal, e);
      f32 key[kLaneDims], correction[kLaneDims];
      XE_UNROLL for (int i = 0; i < kLaneDims; ++i) {
        const int dim = i * kSubgroupSize + lane();
        key[i] = from[min(dim, k.key_size - 1)];
        if (i * kSubgroupSize < kHead)
          correction[i] = from[k.key_size + min(dim, k.value_size - 1)];
      }
      const f32 decay = from[k.key_size + k.value_size];
      XE_UNROLL for (int i = 0; i < kLaneDims; ++i) {
        const int dim = i * kSubgroupSize + lane();
        to->keys[e][dim] = dim < k.key_size ? key[i] : 0.f;
        if (i * kSubgroupSize < kHead) to->corrections[e][dim] = correction[i];
      }
      if (lane() == 0) to->decays[e] = decay;
    }
  }

  // Stores one entry of the sequence's new journal, with the correction times `scale`. A whole
  // sub-group calls it.
  XE_FN void store(const ShortSequence& sequence, int index, Local<f32> key, Local<f32> correction,
                   f32 decay, f32 scale = 1.f) const {
    const In<i32> pages = sequence.pages + 2;
    if (pages[u32(index) / u32(k.page_entries)] <= 0) return;
    const Out<f32> to = entry(pages, index);
    XE_UNROLL for (int first = 0; first < kKeyDims; first += kSubgroupSize) {
      const int dim = first + lane();
      if (dim < k.key_size) to[dim] = key[dim];
      if (first < kHead && dim < k.value_size) to[k.key_size + dim] = scale * correction[dim];
    }
    if (lane() == 0) to[k.key_size + k.value_size] = decay;
  }
};

}  // namespace arc
