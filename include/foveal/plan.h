#pragma once

#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "foveal/types.h"

namespace foveal {

namespace api {
struct PlanState;
}

/// One tile of query rows against one range of keys. Row r is query r / group and head r % group of its KV
/// head. In sparse attention a request is a token, and keys are positions in its index lists.
struct PlanItem {
  int worker;
  int request;
  int kv_head;
  int row_begin;
  int row_end;
  int key_begin;
  int key_end;
};

/// The work of an attention call, dealt to workers. `foveal::plan` makes one; copies share it.
class Plan {
 public:
  explicit Plan(std::shared_ptr<const api::PlanState> state) : state_(std::move(state)) {}

  /// Never `kAuto`.
  Schedule schedule() const;
  const char* kernel() const;

  /// These two wait for the device. A load is in blocks of keys, with a fixed cost for each item.
  std::vector<PlanItem> items() const;
  std::vector<std::int64_t> loads() const;

  /// For the library's own use.
  const api::PlanState& state() const { return *state_; }

 private:
  std::shared_ptr<const api::PlanState> state_;
};

}  // namespace foveal
