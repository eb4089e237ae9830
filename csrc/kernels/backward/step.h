// The gradient of probabilities and quantiles, whose c is a step. See chunks.h for the scheme.
//
// Each query knows its own sum(p * c), so one pass over the buckets finishes the row.
#pragma once

#include "kernels/backward/chunks.h"
#include "kernels/backward/store.h"
#include "queries/derivative.h"

namespace bardist::BARDIST_TARGET {

template <class T>
struct StepGradient {
  // All that `add` needs of a term, worked out beforehand since `add` is the serial part.
  struct alignas(16) Entry {
    T root, below, local, above;  // p * c = mass * root * one of the other three
    double factor;
    int bucket, slot_byte;
  };

  Chunks chunks;
  Slots slots;  // of the steps below, and of those above
  Scratch<Entry> entries;
  Scratch<Scale<T>> chunk_scales;

  StepGradient(int buckets, int round, Side, Layout& layout)
      : chunks(buckets),
        slots(chunks, layout),
        entries(layout.scratch<Entry>(round)),
        chunk_scales(layout.scratch<Scale<T>>(chunks.count)) {}

  template <AnyTeam Team>
  BARDIST_FN void prepare(const Team&, const Grid&) const {}

  // By one member, for the i-th term of a round.
  template <AnyTeam Team>
  BARDIST_FN void record(const Team& team, const Row<T>& row, int i, const Term& term) const {
    const double size = fabs(term.factor);
    const Scale<T> beside(term.factor, row.inv_total, size), local(term.local, row.inv_total, size);
    const bool is_above = term.side == Side::above;
    const int slot = is_above * slots.stride + chunks.toward(term.side, Chunks::of(term.bucket));
    team[entries][i] = {beside.root,
                        is_above ? 0 : beside.remainder,
                        local.remainder,
                        is_above ? beside.remainder : 0,
                        term.factor,
                        term.bucket,
                        slot * int(sizeof(double))};
  }

  // Adds the terms' p * c within their own chunks to `out`, which has space for whole chunks.
  template <AnyTeam Team, class Sum>
  BARDIST_FN void add(const Team& team, const Row<T>& row, int count, Sum* out) const {
    const auto add_at = [=, mass = row.masses.nodes](const Entry& entry, int offset) {
      // `first | offset` equals `first + offset`. A CPU vectorises the sum; `|` saves a GPU an
      // instruction.
      const int first = entry.bucket & -Chunks::kSize,
                k = Team::kIsSerial ? first + offset : first | offset;
      const T beside = k < entry.bucket ? entry.below : entry.above;
      const T c = k == entry.bucket ? entry.local : beside;
      out[k] = multiply_add<Sum>(mass[k] * entry.root, c, out[k]);
    };
    team.template each_in_order<Chunks::kSize>(
        count, team[entries], add_at,
        [slot = reinterpret_cast<char*>(team[slots.both])](const Entry& entry) {
          *reinterpret_cast<double*>(slot + entry.slot_byte) += entry.factor;
        });
  }

  // Stores the row's gradient, given what `add` left in `chunk_gradient` and the sum of p * c.
  template <AnyTeam Team>
  BARDIST_FN void finish(const Team& team, const Row<T>& row, T* chunk_gradient, double sum) const {
    Scale<T>* const scale = team[chunk_scales];
    team.each(chunks.count, [&, slot = team[slots.both]](int chunk) {
      const double c = slot[chunks.toward(Side::below, chunk)] + slot[slots.stride + chunk];
      scale[chunk] = {c - sum, row.inv_total};
    });
    team.template generate_in_chunks<Chunks::kSize>(
        chunks.buckets, get_gradient(team, row), [=, mass = row.masses.nodes](int chunk) {
          return
              [=, local = scale[chunk]](int k) { return local.add_to(chunk_gradient[k], mass[k]); };
        });
  }

  // A row with one term needs no arrays: its c takes one value on each side.
  template <AnyTeam Team, class Rows, int N>
  BARDIST_FN void store_single(const Team& team, const Rows& rows, const Terms<N>& terms,
                               int count) const {
    Scales<T, N> belows, aboves;
    int buckets[N];
    pad_batch(count, belows.root, belows.remainder, aboves.root, aboves.remainder, buckets);
    for (int i = 0; i < count; ++i) {
      const Term term = terms[i];
      const bool is_above = term.side == Side::above;
      belows.set(i, {(is_above ? 0 : term.factor) - term.sum, rows[i].inv_total});
      aboves.set(i, {(is_above ? term.factor : 0) - term.sum, rows[i].inv_total});
      buckets[i] = term.bucket;
    }
    for_each_pass(team, rows, count, [&](const auto& passes) {
      passes.store(get_gradient(team, rows[0]), [&](int i) {
        const int r = passes.first + i;
        return [below = belows[r], above = aboves[r], mass = passes.masses(i),
                bucket = buckets[r]](int k) {
          const T of_below = below.times(mass[k]), of_above = above.times(mass[k]);
          return k < bucket ? of_below : of_above;
        };
      });
    });
    team.each(count, [&](int i) {
      const Term term = terms[i];
      get_gradient(team, rows[i])[term.bucket] =
          T((term.local - term.sum) * rows[i].probability(term.bucket));
    });
  }
};

}  // namespace bardist::BARDIST_TARGET
