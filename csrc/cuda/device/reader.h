// A GPU's row reader (core/reader.h): a team copies its row to scratch, and works on it there.
#pragma once

#include "core/reader.h"
#include "cuda/copy.cuh"

namespace bardist::BARDIST_TARGET {

struct ReadOptions {};

template <class T>
struct RowReader : ReaderBase<T> {
  using ReaderBase<T>::call, ReaderBase<T>::shape, ReaderBase<T>::has_log_weights;

  Scratch<T> nodes;

  RowReader(const Call& call, Layout& layout, ScratchContents contents, const ReadOptions&)
      : ReaderBase<T>(call, layout, RowLayout(call.buckets, contents >= ScratchContents::leaves)),
        nodes(layout.scratch<T>(shape.size())) {}

  // The length of a scratch array that holds something of each node.
  int group_size() const { return shape.size(); }

  // The most rows in a pass (core/passes.h).
  static int count_pass_rows() { return 1; }

  // How many exponents a loop should take. Any beyond the buckets are -inf.
  BARDIST_FN int count_exponents() const { return count_padded_buckets(call.buckets); }

  BARDIST_FN PrefetchTargets get_prefetch_targets(int64_t) const { return {}; }

  // Calls `callback(mass)`, where `mass(k)` is bucket k's, for a row that keeps its exponents.
  template <class Callback>
  BARDIST_FN void dispatch_masses(const Row<T>& row, Callback callback) const {
    callback([exponents = this->get_exponents(row)](int k) { return exponents.mass(k); });
  }

  // A collective.
  template <ScratchContents kContents, AnyTeam Team>
  BARDIST_FN Row<T> read(const Team& team, int64_t index) const {
    const SumTree<T> tree{shape, team[nodes]};
    const T* const log_weights = has_log_weights ? team[this->log_weights] : nullptr;
    T max_logit = copy_row(team, call, index, tree.nodes), max_exponent = 0;
    if (has_log_weights) {
      add_log_weights(team, call.buckets, tree.nodes, team[this->log_weights], this->bits_per_logit,
                      max_logit, max_exponent);
    }
    const Exponents<T> row{tree.nodes, has_log_weights ? max_exponent : max_logit, this->rate,
                           this->floor};
    const auto mass = [=](int k) { return row.mass(k); };
    double total = 0;
    if constexpr (kContents == ScratchContents::total) {
      total = team.sum(count_exponents(), mass);
    } else if constexpr (kContents == ScratchContents::masses) {
      total = team.generate_sum(count_exponents(), tree.nodes, mass);
    } else if constexpr (kContents == ScratchContents::tree) {
      fill_leaves_and_parents(team, tree, mass);
      each_height<512>(team, shape, 1, shape.depth,
                       [&](const auto& part, int height) { tree.sum_height(part, height); });
      total = tree.nodes[shape.root];
    }
    return {call,      index,        0,
            tree,      tree.nodes,   log_weights,
            max_logit, max_exponent, this->inv_temperature,
            total,     1 / total};
  }

 private:
  // Each thread sums four leaves while it holds them in registers.
  template <AnyTeam Team, class Leaf>
  static BARDIST_FN void fill_leaves_and_parents(const Team& team, SumTree<T> tree, Leaf leaf) {
    team.each_vector(tree.shape.count[1], [=, parent = tree.at_height(1)](int i) {
      const Pack<T> four{leaf(4 * i), leaf(4 * i + 1), leaf(4 * i + 2), leaf(4 * i + 3)};
      reinterpret_cast<Pack<T>*>(tree.nodes)[i] = four;
      parent[i] = SumTree<T>::sum_of(four.item[0], four.item[1], four.item[2], four.item[3]);
    });
  }
};

}  // namespace bardist::BARDIST_TARGET
