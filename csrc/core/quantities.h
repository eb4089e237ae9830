// The table of quantities. It drives the dispatch here and, through bindings.cpp, the Python
// checks, ops and backward.
//
//   name      what the ops call it
//   op        the torch op that computes it, which also says what its argument is: levels for
//             `invert`, points for `evaluate`, a seed for `sample`, new borders for `rebin`,
//             the mass outside for `region`, and log-probabilities for `divergence`
//   results   for each level or point, for each row with `summarize` and `divergence`, and else
//             for each bucket
//   gradient  kernel: its kernel has a backward pass; zero: it is piecewise constant;
//             elementwise: torch computes it; none: asking for it raises
//   kernel    cpu/kernels/ and cuda/kernels/ each define a function `run_<kernel>`
#pragma once

// clang-format off
#define BARDIST_QUANTITIES(X)                                             \
  /* name              op         results  gradient     kernel */         \
  X(icdf,              invert,    1,       kernel,      quantile)         \
  X(isf,               invert,    1,       kernel,      quantile)         \
  X(shortfall_below,   invert,    1,       kernel,      shortfall)        \
  X(shortfall_above,   invert,    1,       kernel,      shortfall)        \
  X(central_interval,  invert,    2,       kernel,      quantile)         \
  X(shortest_interval, invert,    2,       none,        shortest_interval)\
  X(draws,             sample,    1,       kernel,      quantile)         \
  X(cdf,               evaluate,  1,       kernel,      probability)      \
  X(sf,                evaluate,  1,       kernel,      probability)      \
  X(log_cdf,           evaluate,  1,       kernel,      probability)      \
  X(log_sf,            evaluate,  1,       kernel,      probability)      \
  X(log_prob,          evaluate,  1,       kernel,      log_prob)         \
  X(crps,              evaluate,  1,       kernel,      crps)             \
  X(excess_below,      evaluate,  1,       kernel,      excess)           \
  X(excess_above,      evaluate,  1,       kernel,      excess)           \
  X(log_excess_below,  evaluate,  1,       kernel,      excess)           \
  X(log_excess_above,  evaluate,  1,       kernel,      excess)           \
  X(region_score,      evaluate,  1,       none,        region_score)     \
  X(region,            region,    1,       none,        region)           \
  X(mean,              summarize, 1,       kernel,      moments)          \
  X(variance,          summarize, 1,       kernel,      moments)          \
  X(stddev,            summarize, 1,       kernel,      moments)          \
  X(moments,           summarize, 2,       kernel,      moments)          \
  X(mode,              summarize, 1,       zero,        mode)             \
  X(entropy,           summarize, 1,       kernel,      entropy)          \
  X(divergence,        divergence, 1,      kernel,      divergence)       \
  X(probs,             reweight,  1,       kernel,      probs)            \
  X(log_probs,         reweight,  1,       kernel,      log_probs)        \
  X(rebin,             rebin,     1,       kernel,      rebin)            \
  X(log_mass,          log_mass,  1,       elementwise, log_mass)
// clang-format on

namespace bardist {

#define BARDIST_ENUMERATOR(name, ...) name,
enum class Quantity { BARDIST_QUANTITIES(BARDIST_ENUMERATOR) };
#undef BARDIST_ENUMERATOR

}  // namespace bardist
