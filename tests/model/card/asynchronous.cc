#include "card/asynchronous.h"

#include "card/dice.h"
#include "card/tensor_memory.h"

namespace foveal::model {
namespace {

bool land_transfer(Cluster& cluster) {
  if (cluster.transfers.empty()) return false;
  dice.take_any(cluster.transfers)();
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
  if (!cluster.tensor_work.empty() && dice.one_in(2)) return finish_tensor_work(cluster);
  return (dice.one_in(2) && land_transfer(cluster)) || land_from_a_warp(cluster, land_copies) ||
         land_transfer(cluster) || finish_tensor_work(cluster);
}

}  // namespace foveal::model
