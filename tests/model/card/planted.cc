#include "card/planted.h"

#include <string_view>

#include "card/control.h"
#include "card/machine.h"

namespace foveal::model {
namespace {

constexpr auto kSlipNames = std::to_array<std::string_view>(
    {"lane quarter", "commit", "commit's wait", "fence before sync", "fence after sync", "proxy fence",
     "wait for loads", "wait for stores", "operand bit", "instruction bit"});

struct Plant {
  Slip slip{};
  int warp = -1;
  int bit = 0;
} plant;

}  // namespace

uint64_t planted(Slip slip) {
  return plant.warp == this_warp().index && plant.slip == slip ? uint64_t{1} << plant.bit : 0;
}

}  // namespace foveal::model

bool foveal_model_plant(const char* slip, int warp, int bit) {
  using foveal::model::kSlipNames;
  const auto* const name = std::ranges::find(kSlipNames, slip);
  foveal::model::plant = {static_cast<foveal::model::Slip>(name - kSlipNames.begin()), warp, bit};
  return name != kSlipNames.end();
}
