// What the model says when a kernel breaks a rule.
#pragma once

#include <sstream>
#include <string>

#include "card/machine.h"

namespace foveal::model {

template <class... Parts>
std::string text(const Parts&... parts) {
  return (std::ostringstream() << ... << parts).str();
}

/// Ends the launch. `deed` follows the name of the running thread, and its call stack follows that.
[[noreturn]] void report_fault(const std::string& deed);

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fault(Parts... parts) {
  running::stack = 0;  // Ends the checks: strings may run on code that the kernels' files have compiled.
  report_fault(text(parts...));
}

/// What each warp waits for.
std::string describe_deadlock(const Cluster& cluster);

inline void require_hopper(const char* instruction) {
  if (architecture() < 90) fault("runs ", instruction, ", which sm_", architecture(), " lacks");
}

/// The operands of an `.aligned` collective, which must be the same in all 32 lanes.
template <class Operands>
Operands agreed_operands(Warp& warp, uint32_t lanes) {
  const char* const name = warp.threads[__builtin_ctz(lanes)].collective->name;
  if (lanes != kWholeWarp) fault("runs ", name, " after some of its warp's lanes have exited");
  const Operands first = warp.operands_of<Operands>(0);
  for_each_lane(lanes, [&](int lane) {
    if (warp.operands_of<Operands>(lane) != first) fault("is in a warp whose lanes disagree about ", name);
  });
  return first;
}

}  // namespace foveal::model
