// Segments: the integrals of the cdf over consecutive buckets. docs/maths.md derives `combine`.
#pragma once

#include "scan/prefixes.h"

namespace bardist::BARDIST_TARGET {

// Consecutive buckets. With G(t) the mass from the segment's start to t, `integral` and
// `square_integral` integrate G and G^2 across the segment.
template <class T>
struct Segment {
  T mass, width, integral, square_integral;

  static BARDIST_FN Segment uniform(T mass, T width) {
    const T integral = mass * (width * T(0.5));
    return {mass, width, integral, mass * T(2. / 3) * integral};
  }

  // This segment followed by the next. Across the next, G is `mass + next's G`, which adds
  // mass * width to its integral, and mass^2 * width + 2 * mass * integral to that of its square.
  BARDIST_FN Segment combine(const Segment& next) const {
    const T across_next = multiply_add(mass, next.width, next.integral);
    return {
        mass + next.mass, width + next.width, integral + across_next,
        multiply_add(mass, across_next + next.integral, square_integral + next.square_integral)};
  }
};

// Where G rises straight from a to b, its mean is (a + b) / 2, and that of its square is a third of
// this.
template <class T>
BARDIST_FN T thrice_mean_square(T a, T b) {
  return multiply_add(a + b, a, b * b);
}

// The segment of four siblings, where `at(position)` counts from the segments' start.
template <class At>
BARDIST_FN auto combine_siblings(At at) {
  return at(0).combine(at(1)).combine(at(2).combine(at(3)));
}

// A scan (scan/prefixes.h) of the segment on one side of a node: its mass, and its square integral
// if kSquares, else its integral. Segments start at that side's end of the row. Integrals below
// kLowestStoredHeight are computed from the leaves when they are needed.
template <class T, bool kSquares, Side kSide, int kRowStep>
struct IntegralScan {
  static constexpr int kMirror = kSide == Side::below ? 0 : 3;

  T *mass, *width;
  T *integral, *square_integral;  // of the nodes from `first_stored` on
  int first_stored, first_parent, tree_size;

  BARDIST_FN int row_offset(int i) const { return i * kRowStep * tree_size; }

  BARDIST_FN IntegralScan advance_rows(int rows) const {
    const int offset = rows * tree_size;
    return {mass + offset, width,        integral + offset, square_integral + kSquares * offset,
            first_stored,  first_parent, tree_size};
  }

  // The children of N nodes: leaves, or nodes whose integrals are stored.
  template <int N, bool kLeaves>
  struct Loaded {
    Quads<T, N> mass, width, integral, square_integral;

    template <class Index>
    BARDIST_FN Loaded(const IntegralScan& nodes, int count, Index first_child)
        : mass(count, [&](int i) { return nodes.mass + nodes.row_offset(i) + first_child(i); }),
          width(count, [&](int i) { return nodes.width + first_child(i); }),
          integral(kLeaves ? 0 : count,
                   [&](int i) { return nodes.integral + nodes.stored_index(i, first_child(i)); }),
          square_integral(kLeaves || !kSquares ? 0 : count, [&](int i) {
            return nodes.square_integral + nodes.stored_index(i, first_child(i));
          }) {}

    BARDIST_FN Segment<T> at(int position, int i) const {
      const int n = position ^ kMirror;
      const T m = mass.child[n][i], w = width.child[n][i];
      if constexpr (kLeaves) {
        return Segment<T>::uniform(m, w);
      } else {
        return {m, w, integral.child[n][i], kSquares ? square_integral.child[n][i] : 0};
      }
    }

    // The segment of all four. For leaves it is cheaper to sum their integrals directly.
    BARDIST_FN Segment<T> all(int i) const {
      if constexpr (kLeaves) {
        T a = at(0, i).mass, total_width = at(0, i).width;
        T twice = a * total_width, thrice_square = a * twice;
        const auto extend = [&](int position) {
          const T w = at(position, i).width, b = a + at(position, i).mass;
          twice = multiply_add(w, a + b, twice);
          thrice_square = multiply_add(w, thrice_mean_square(a, b), thrice_square);
          a = b, total_width += w;
        };
        extend(1), extend(2), extend(3);
        return {a, total_width, twice * T(0.5), thrice_square * T(1. / 3)};
      } else {
        return combine_siblings([&](int position) { return at(position, i); });
      }
    }
  };

  // The children of one node, if they are parents of leaves and not stored.
  struct FromLeaves {
    const IntegralScan& nodes;
    int first_leaf;
    Quads<T, 1> mass, width;

    template <class Index>
    BARDIST_FN FromLeaves(const IntegralScan& nodes, int, Index first_child)
        : nodes(nodes),
          first_leaf(4 * (first_child(0) - nodes.first_parent)),
          mass(1, [&](int) { return nodes.mass + first_child(0); }),
          width(1, [&](int) { return nodes.width + first_child(0); }) {}

    BARDIST_FN Segment<T> at(int position, int) const {
      const int n = position ^ kMirror;
      const Segment<T> local =
          Loaded<1, true>(nodes, 1, [&](int) { return first_leaf + 4 * n; }).all(0);
      return {mass.child[n][0], width.child[n][0], local.integral, local.square_integral};
    }

    BARDIST_FN Segment<T> all(int) const {
      return combine_siblings([&](int position) { return at(position, 0); });
    }
  };

  template <int N, class Siblings>
  struct Children : Siblings {
    using Siblings::Siblings;

    BARDIST_FN Pair<T> enter(int i, int position, Pair<T> parent) const {
      const Segment<T> none{parent.first, 0, parent.second, parent.second};
      const Segment<T> one = none.combine(this->at(0, i)), two = one.combine(this->at(1, i));
      const Segment<T> three = two.combine(this->at(2, i));
      const auto chosen = [&](T Segment<T>::* field) {
        return select<N>(position, none.*field, one.*field, two.*field, three.*field);
      };
      return {chosen(&Segment<T>::mass),
              chosen(kSquares ? &Segment<T>::square_integral : &Segment<T>::integral)};
    }
  };

  BARDIST_FN int stored_index(int i, int node) const { return row_offset(i) + node - first_stored; }

  BARDIST_FN Pair<T> root(int) const { return {0, 0}; }

  template <class Callback>
  BARDIST_FN void dispatch_height(int height, Callback callback) const {
    const auto loaded = [this](auto are_leaves) {
      return [this](auto batch, int count, auto first_child) {
        constexpr int N = decltype(batch)::value;
        return Children<N, Loaded<N, decltype(are_leaves)::value>>(*this, count, first_child);
      };
    };
    if constexpr (kLowestStoredHeight == 2) {
      if (height == 1) {
        return callback([this](auto, int count, auto first_child) {
          return Children<1, FromLeaves>(*this, count, first_child);
        });
      }
    }
    height == 0 ? callback(loaded(std::true_type())) : callback(loaded(std::false_type()));
  }
};

}  // namespace bardist::BARDIST_TARGET
