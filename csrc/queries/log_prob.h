// The log mass at a point mass, and the log density elsewhere.
#pragma once

#include "queries/query.h"
#include "scan/log_sum_exp.h"

namespace bardist::BARDIST_TARGET {

template <int N>
struct LogProbOperands : Points<N> {
  double log_density[N];  // of the bucket alone
  int first_atom[N], atoms[N];

  BARDIST_FN void set(int i, Quantity, const Grid& grid, const Location& at) {
    const int k = density_bucket(grid, at);
    const Range range = atoms_at(grid, at);
    this->y[i] = at.y, this->bucket[i] = k;
    log_density[i] = (at.is_regular ? at.within : grid.bucket(k)).log_density(at.y);
    first_atom[i] = range.first, atoms[i] = range.last - range.first;
  }

  // The bucket whose probability alone moves the value; -1 at a point mass, or if it is not finite.
  BARDIST_FN int plain_bucket(int i, double value) const {
    const int k = this->bucket[i];
    return (atoms[i] == 0) & (fabs(value) < kInf) ? k : -1;
  }
};

template <class T>
struct LogProb : Query<T> {
  using Locator = AtPoints;
  using Query<T>::Query;
  static constexpr ScratchContents kContents = ScratchContents::total;
  static constexpr Shape kShape = Shape::spike;
  static constexpr bool kIsLoss = true;

  template <int N>
  using Operands = LogProbOperands<N>;

  template <int N, AnyTeam Team, class Rows>
  BARDIST_CPU_NOINLINE void values(const Team& team, const Rows& rows, const Operands<N>& operands,
                                   double (&out)[N], int count) const {
    assume_batch_size<N>(count);
    // The logarithms go first, so that the loads need not wait for them.
    constexpr int kStep = Rows::kRowStep;
    double normalisers[kStep ? N : 1];
    logs_of_totals<T>([&](int i) { return rows[i].total; }, normalisers, kStep ? count : 1);
    log_masses(rows, count, [&](int i) { return operands.bucket[i]; }, out);
    for (int i = 0; i < count; ++i) {
      out[i] = out[i] - normalisers[i * kStep] + operands.log_density[i];
    }
    // Many of a row's points may lie on one long run of point masses, so its sum is kept.
    int known = -1;
    double of_atoms = 0;
    each_where<int>(
        count, [&](int i) { return operands.atoms[i] > 0; },
        [&](int i) {
          const int first = operands.first_atom[i];
          if (Rows::kRowStep > 0 || first != known) {
            of_atoms = log_probability(team, rows[i], {first, first + operands.atoms[i]});
          }
          known = first;
          if (of_atoms > -kInf) out[i] = of_atoms;
        });
  }

  template <AnyTeam Team>
  BARDIST_CPU_NOINLINE Derivative derivative(const Team& team, const Row<T>& row,
                                             const Location& at, double) const {
    const Grid grid = row.grid();
    const int k = density_bucket(grid, at);
    const Range atoms = atoms_at(grid, at);
    const double of_atoms = atoms.first < atoms.last ? log_probability(team, row, atoms) : -kInf;
    Derivative d;
    if (of_atoms > -kInf && atoms.last - atoms.first > 1) {
      d.term = {1, 0, 1, at.y, of_atoms, at.bucket, Side::below, Term::Kind::point_masses};
    } else if (of_atoms > -kInf) {
      d.term = Term::spike(atoms.first);
    } else if (const Bucket bucket = at.is_regular ? at.within : grid.bucket(k);
               row.log_mass(k) > -kInf && bucket.has_density_at(at.y)) {
      d.term = Term::spike(k);
      d.grad_argument = bucket.log_density_slope(at.y);
    }
    return d;
  }
};

}  // namespace bardist::BARDIST_TARGET
