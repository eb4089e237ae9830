// The CPU kernels of the probabilities, their logarithms, and the logarithms of masses.
#include "kernels/backward/reweight.h"
#include "cpu/launch.h"
#include "cpu/passes.h"
#include "kernels/forward/log_mass.h"

namespace bardist::BARDIST_TARGET {

namespace {

template <class T>
struct GroupProbs : Probs<T> {
  GroupProbs(const Call& call, Layout& layout) : Probs<T>(call, layout, {choose_order(call)}) {}

  BARDIST_FN bool run_group(const Team& team, const RowGroup<T>& rows, int count) const {
    T factors[Team::kMaxRows];
    pad_batch(count, factors);
    for (int i = 0; i < count; ++i) factors[i] = this->get_factor(rows[i]);
    for_each_pass(team, rows, count, [&](const auto& pass) {
      pass.store_mapped(get_result_row<T>(rows.call, rows.first), [&](int i) {
        return [factor = factors[pass.first + i]](T mass) { return mass * factor; };
      });
    });
    return true;
  }
};

template <class T>
struct GroupLogProbs : LogProbs<T> {
  using LogProbs<T>::LogProbs;

  // The logarithms of a group's totals vectorise.
  BARDIST_FN bool run_group(const Team& team, const RowGroup<T>& rows, int count) const {
    this->template store_logs<Team::kMaxRows>(team, rows, count);
    return true;
  }
};

template <class T>
struct StoringLogProbsBackward : LogProbsBackward<T> {
  StoringLogProbsBackward(const Call& call, Layout& layout)
      : LogProbsBackward<T>(call, layout, {.contents = choose_exponents_and_masses<T>(call)}) {}
};

}  // namespace

void run_probs(const Call& call, const Launch& launch) {
  dispatch_direction<GroupProbs, ProbsBackward>(call, launch);
}

void run_log_probs(const Call& call, const Launch& launch) {
  dispatch_direction<GroupLogProbs, StoringLogProbsBackward>(call, launch);
}

void run_log_mass(const Call& call, const Launch& launch) { dispatch_dtype<LogMass>(call, launch); }

}  // namespace bardist::BARDIST_TARGET
