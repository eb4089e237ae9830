// The gradient of log densities: weight * (fraction - p), where `fraction` is each bucket's part of
// the density at the point. That is 1 in the point's bucket, unless several point masses lie there.
#pragma once

#include "kernels/backward/chunks.h"
#include "kernels/backward/store.h"
#include "queries/derivative.h"

namespace bardist::BARDIST_TARGET {

template <class T>
struct SpikeGradient {
  Scratch<Term> terms;

  SpikeGradient(int, int round, Side, Layout& layout) : terms(layout.scratch<Term>(round)) {}

  template <AnyTeam Team>
  BARDIST_FN void prepare(const Team&, const Grid&) const {}

  // By one member, for the i-th term of a round.
  template <AnyTeam Team>
  BARDIST_FN void record(const Team& team, const Row<T>&, int i, const Term& term) const {
    team[terms][i] = term;
  }

  // Adds the terms' weight * fraction to `out`.
  template <AnyTeam Team, class Sum>
  BARDIST_FN void add(const Team& team, const Row<T>& row, int count, Sum* out) const {
    BARDIST_NO_UNROLL
    for (int i = 0; i < count; ++i) {
      each_fraction(team, row, team[terms][i],
                    [=](int k, double fraction) { out[k] += Sum(fraction); });
    }
  }

  template <AnyTeam Team>
  BARDIST_FN void finish(const Team& team, const Row<T>& row, T* gradient, double sum) const {
    store_log_softmax_gradient(team, row, [=](int k) { return gradient[k]; }, sum);
  }

  // A row with one term needs no array: its gradient is -weight * p but for the term's own buckets.
  template <AnyTeam Team, class Rows, int N>
  BARDIST_FN void store_single(const Team& team, const Rows& rows, const Terms<N>& terms,
                               int count) const {
    Scales<T, N> scales;
    pad_batch(count, scales.root, scales.remainder);
    for (int i = 0; i < count; ++i) scales.set(i, {-terms.sum[i], rows[i].inv_total});
    const auto out = get_gradient(team, rows[0]);
    for_each_pass(team, rows, count, [&](const auto& pass) {
      pass.store_mapped(out, [&](int i) {
        return [scale = scales[pass.first + i]](T mass) { return scale.times(mass); };
      });
    });

    T local[N];
    for (int i = 0; i < count; ++i) local[i] = get_mass(rows, i, terms.bucket[i]);
    for (int i = 0; i < count; ++i) local[i] = scales[i].add_to(T(terms.local[i]), local[i]);
    const int buckets = rows.call.buckets;
    team.each(count, [&](int i) { out[i * buckets + terms.bucket[i]] = local[i]; });
    each_where(
        count, [&](int i) { return terms.kind[i] != Term::Kind::plain; },
        [&](int i) {
          const Row<T> row = rows[i];
          each_fraction(team, row, terms[i], [&](int k, double fraction) {
            out[i * buckets + k] = T(fraction - terms.sum[i] * row.probability(k));
          });
        });
  }

 private:
  template <AnyTeam Team, class Callback>
  static BARDIST_FN void each_fraction(const Team& team, const Row<T>& row, const Term& term,
                                       Callback callback) {
    if (term.kind == Term::Kind::plain)
      return team.once([&] { callback(term.bucket, term.local); });
    const Range atoms = row.grid().atoms_at(term.bucket, term.y);
    team.each(atoms.last - atoms.first, [&](int i) {
      const int k = atoms.first + i;
      callback(k, term.factor * exp(row.log_probability(k) - term.log_sum));
    });
  }
};

}  // namespace bardist::BARDIST_TARGET
