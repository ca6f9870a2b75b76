#include "card/reports.h"

#include <backtrace.h>

#include <filesystem>
#include <map>
#include <string_view>

#include "card/scheduler.h"

namespace foveal::model {
namespace {

std::string name_of(const Block& block) {
  const uint3 index = block.index;
  return index.y == 0 && index.z == 0 ? text("block ", index.x)
                                      : text("block (", index.x, ", ", index.y, ", ", index.z, ")");
}

/// The lines of kernel source that the running thread is in, innermost first.
std::string call_stack() {
  const auto complain = [](void* lines, const char* message, int) {
    *static_cast<std::string*>(lines) += text("\n  (", message, ")");
  };
  const auto add = [](void* lines, uintptr_t, const char* file, int line, const char*) {
    const std::string_view path = file != nullptr ? file : "";
    const bool is_kernels =
        path.ends_with(".cu") || path.find("src/cuda/") != path.npos || path.find("src/core/") != path.npos;
    if (is_kernels)
      *static_cast<std::string*>(lines) +=
          text("\n  at ", std::filesystem::path(path).lexically_normal().string(), ":", line);
    return 0;
  };
  std::string lines;
  static backtrace_state* const state = backtrace_create_state(nullptr, 0, complain, &lines);
  backtrace_full(state, 0, add, complain, &lines);
  return lines;
}

std::string describe_wait(const Thread& thread) {
  const Warp& warp = *thread.warp;
  if (const NamedBarrier* const barrier = warp.parked_at) {
    const bool is_clusters = barrier == &warp.block->cluster->barrier;
    const int all = kLanes * (is_clusters ? warp.block->cluster->live_warps : warp.block->live_warps);
    return text(is_clusters ? "the cluster's barrier"
                            : text("named barrier ", barrier - warp.block->named_barriers.data()),
                ", which has ", barrier->arrived, " of ", barrier->expected != 0 ? barrier->expected : all,
                " threads");
  }
  if ((warp.ready & thread.bit()) != 0) return "nothing";
  if ((warp.converged & thread.bit()) != 0) return text("other lanes at ", thread.collective->name);
  const MBarrier& barrier = *thread.awaited;
  return text("mbarrier \"", thread.awaited_name, "\" at byte ", barrier.address - SharedWindow::kFirst,
              ", whose phase ", barrier.phase, " lacks ", barrier.pending, " of ", barrier.count,
              " arrivals and ", barrier.bytes, " bytes");
}

std::string describe(const Warp& warp) {
  if (warp.live == 0) return "has exited";
  std::map<std::string, int> lanes;
  for_each_lane(warp.live, [&](int lane) { ++lanes[describe_wait(warp.threads[lane])]; });
  std::string waits;
  for (const auto& [wait, count] : lanes) {
    waits += text(waits.empty() ? "waits for " : "; and for ", wait);
    if (count < kLanes) waits += text(" (", count, count == 1 ? " lane)" : " lanes)");
  }
  return waits;
}

}  // namespace

void report_fault(const std::string& deed) {
  abandon_launch(text(name_of(this_block()), ", warp ", this_warp().index, ", lane ", this_thread().lane, " ",
                      deed, call_stack()));
}

std::string describe_deadlock(const Cluster& cluster) {
  std::string report = "deadlock";
  for (const Warp* warp : cluster.warps)
    report += text("\n  ", name_of(*warp->block), ", warp ", warp->index, " ", describe(*warp));
  return report;
}

}  // namespace foveal::model
