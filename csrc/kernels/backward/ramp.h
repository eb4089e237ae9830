// The gradient of the excess (expected improvement), shortfall and the CRPS, whose c is a ramp on
// one fixed side. See chunks.h for the scheme.
#pragma once

#include "kernels/backward/chunks.h"
#include "kernels/backward/store.h"
#include "queries/derivative.h"

namespace bardist::BARDIST_TARGET {

template <class T>
struct RampGradient {
  // In a chunk, p * c = mass * root * (constant + slope * distance); see math/scale.h.
  struct alignas(16) ChunkLine {
    T root, constant, slope;
  };

  Chunks chunks;
  Side side;
  // The distance of each bucket's mean from the border of its chunk that is nearest the queries, in
  // length units. Measured from there, a ramp is a sum of two terms with one sign.
  Table<T> distances;
  Slots slots;  // of the lines' constants, and of their slopes
  Scratch<Term> terms;
  Scratch<ChunkLine> lines;

  RampGradient(int buckets, int round, Side side, Layout& layout)
      : chunks(buckets),
        side(side),
        distances(layout.table<T>(buckets)),
        slots(chunks, layout),
        terms(layout.scratch<Term>(round)),
        lines(layout.scratch<ChunkLine>(chunks.count)) {}

  template <AnyTeam Team>
  BARDIST_FN void prepare(const Team& team, const Grid& grid) const {
    const double inv_unit = sign(side) * grid.inv_length_unit();
    grid.each_bucket(team, [&, out = team[distances]](int k, const Bucket& bucket) {
      out[k] = T(bucket.mean_from(nearest_border(grid, Chunks::of(k))) * inv_unit);
    });
  }

  // By one member, for the i-th term of a round.
  template <AnyTeam Team>
  BARDIST_FN void record(const Team& team, const Row<T>&, int i, const Term& term) const {
    team[terms][i] = term;
  }

  // Adds the terms' p * c within their own chunks to `out`.
  template <AnyTeam Team, class Sum>
  BARDIST_FN void add(const Team& team, const Row<T>& row, int count, Sum* out) const {
    BARDIST_NO_UNROLL
    for (int i = 0; i < count; ++i) add_one(team, row, team[terms][i], out);
  }

  template <AnyTeam Team, class Sum>
  BARDIST_FN void add_one(const Team& team, const Row<T>& row, const Term& term, Sum* out) const {
    const Grid grid = row.grid();
    const T* const mass = row.masses.nodes;
    const double inv_total = row.inv_total, slope = term.factor * sign(side);
    const double local = term.local, y = term.y;
    const int bucket = term.bucket, chunk = Chunks::of(bucket);
    grid.each_bucket(team, chunks[chunk],
                     [=, above = side == Side::above](int k, const Bucket& at) {
                       const double beside = slope * at.mean_from(y);
                       out[k] += Sum(mass[k] * inv_total *
                                     (k == bucket             ? local
                                      : (k > bucket) == above ? beside
                                                              : 0));
                     });
    team.once([&, slot = team[slots.both] + chunks.toward(side, chunk)] {
      slot[0] += slope * (Chunks::origin(grid) - y), slot[slots.stride] += slope;
    });
  }

  // Adds the chunks' lines to `gradient`, and stores the row's gradient.
  template <AnyTeam Team>
  BARDIST_FN void finish(const Team& team, const Row<T>& row, T* gradient, double) const {
    ChunkLine* const line = team[lines];
    const Grid grid = row.grid();
    const double unit = sign(side) * grid.length_unit(), origin = Chunks::origin(grid);
    team.each(chunks.count, [&](int chunk) {
      const double* const slot = team[slots.both] + chunks.toward(side, chunk);
      const double slope = slot[slots.stride];
      const double constant = multiply_add(slope, nearest_border(grid, chunk) - origin, slot[0]);
      const double size = fabs(constant) + fabs(slope * unit);
      const Scale<T> scale(constant, row.inv_total, size);
      line[chunk] = {scale.root, scale.remainder,
                     Scale<T>(slope * unit, row.inv_total, size).remainder};
    });
    const T *const mass = row.masses.nodes, *const distance = team[distances];
    const double sum = team.template generate_sum_in_chunks<Chunks::kSize>(
        chunks.buckets, gradient, [=](int chunk) {
          return [=, local = line[chunk]](int k) {
            const T c = multiply_add(local.slope, distance[k], local.constant);
            return multiply_add(mass[k] * local.root, c, gradient[k]);
          };
        });
    store_log_softmax_gradient(team, row, [=](int k) { return gradient[k]; }, sum);
  }

 private:
  BARDIST_FN double nearest_border(const Grid& grid, int chunk) const {
    return grid.border(side == Side::above ? chunks[chunk].first : chunks[chunk].last);
  }
};

}  // namespace bardist::BARDIST_TARGET
