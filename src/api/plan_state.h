// What a `Plan` holds.
#pragma once

#include <array>
#include <memory>

#include "api/device.h"
#include "api/route.h"
#include "foveal/plan.h"

namespace foveal::api {

/// All that a plan's items depend on, but for the values in tensors.
class PlanShape {
 public:
  PlanShape() = default;
  explicit PlanShape(const core::AttentionProblem& problem);

  /// Throws a `ValueError` that names the first difference.
  void require_same(const PlanShape& call) const;

  template <class Visit>
  void for_each_value(const Visit& visit) const {
    for (const Property& property : properties_) visit(property.value);
  }

 private:
  struct Property {
    const char* name;
    int64_t value;
  };

  std::array<Property, 15> properties_{};
};

struct PlanState {
  core::Target target;
  core::AttentionProblem problem;  ///< For its shapes: its tensors may be gone.
  PlanShape shape;
  core::PlanOptions options;
  bool has_work = false;  ///< If not, it has no route.
  Route route;
  const char* kernel = nullptr;
  void* memory = nullptr;  ///< Null if nothing had to be written.
  uint64_t stamp = 0;
  std::unique_ptr<Buffer> own_memory;
};

}  // namespace foveal::api
