#include "card/asynchronous.h"

#include "card/dice.h"
#include "card/scheduler.h"

namespace foveal::model {
namespace {

bool land_box(Cluster& cluster) {
  if (cluster.boxes.empty()) return false;
  std::swap(cluster.boxes[dice.below(cluster.boxes.size())], cluster.boxes.back());
  const std::function<void()> land = std::move(cluster.boxes.back());
  cluster.boxes.pop_back();
  land();
  return true;
}

bool land_from_a_warp(Cluster& cluster, bool (*land)(Warp&)) {
  const size_t count = cluster.warps.size();
  size_t index = dice.below(count);
  for (size_t left = count; left > 0; --left, index = index + 1 < count ? index + 1 : 0) {
    if (land(*cluster.warps[index])) return true;
  }
  return false;
}

}  // namespace

bool land_something(Cluster& cluster) {
  // Nobody sleeps until a wgmma is done, so it can always be left to the wait.
  if (cluster.haste > 0 && dice.one_in(4) && land_from_a_warp(cluster, finish_product_group)) return true;
  return (dice.one_in(2) && land_box(cluster)) || land_from_a_warp(cluster, land_copies) || land_box(cluster);
}

}  // namespace foveal::model
