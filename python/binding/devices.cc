// What `foveal._device` builds its arrays and its timer from, and the probes of `foveal selftest`.
#include "api/device.h"
#include "api/messages.h"
#include "bindings.h"
#include "cuda/backend.h"
#include "cuda/device.h"
#include "cuda/sm100/probes.h"
#include "dlpack.h"
#include "tensors.h"

namespace foveal::binding {
namespace {

void* to_pointer(uintptr_t address) { return reinterpret_cast<void*>(address); }

double time_on_device(const nb::callable& function, int index) {
  const api::DeviceGuard guard({DeviceKind::kCuda, index});
  if constexpr (api::kWithCuda) return cuda::time_default_stream([&] { function(); });
  return 0;  // The guard has thrown.
}

void wait_for_default_stream(int index, uintptr_t stream) {
  api::order_streams({DeviceKind::kCuda, index}, nullptr, to_pointer(stream));
}

nb::list run_probes(int index) {
  const Device device{DeviceKind::kCuda, index};
  const api::DeviceGuard guard(device);
  [[maybe_unused]] const core::Target target = api::target_of(device);
  nb::list verdicts;
  [[maybe_unused]] const auto add = [&](const std::vector<cuda::Probe>& probes) {
    for (const cuda::Probe& probe : probes) verdicts.append(nb::make_tuple(probe.name, probe.passed));
  };
  if constexpr (api::kWithCuda) add(cuda::sm80::run_probes(target));
  if constexpr (FOVEAL_WITH_SM90 != 0) {
    if (target.architecture == 90) add(cuda::sm90::run_probes(target));
  }
  return verdicts;
}

std::span<const cuda::sm100::NativeProbe> blackwell_probes() {
  if constexpr (FOVEAL_WITH_SM100 != 0) return cuda::sm100::probes();
  return {};
}

nb::list native_probes() {
  nb::list names;
  for (const auto& probe : blackwell_probes()) names.append(probe.name);
  return names;
}

nb::tuple run_native_probe(int index, size_t number) {
  if (number >= blackwell_probes().size()) throw nb::index_error("there is no such probe");
  const Device device{DeviceKind::kCuda, index};
  const api::DeviceGuard guard(device);
  const cuda::sm100::Finding finding = blackwell_probes()[number].run(api::target_of(device));
  return nb::make_tuple(finding.passed, finding.seen.c_str());
}

}  // namespace

void bind_devices(nb::module_& module) {
  nb::class_<api::Buffer>(module, "Buffer")
      .def("__init__",
           [](api::Buffer* self, int device, size_t bytes) {
             new (self) api::Buffer(device_from_index(device), bytes, std::optional<void*>(nullptr));
           })
      .def_prop_ro("address",
                   [](const api::Buffer& self) { return reinterpret_cast<uintptr_t>(self.data()); })
      .def("upload",
           [](const api::Buffer& self, uintptr_t from) {
             api::copy_and_wait(self.device(), self.data(), to_pointer(from), self.bytes());
           })
      .def("download", [](const api::Buffer& self, uintptr_t to) {
        api::copy_and_wait(self.device(), to_pointer(to), self.data(), self.bytes());
      });
  module.def("synchronize", [](int index) { api::synchronize({DeviceKind::kCuda, index}); });
  module.def("run_probes", run_probes);
  module.def("native_probes", native_probes);
  module.def("run_native_probe", run_native_probe);
  module.def("time_on_device", time_on_device);
  module.def("wait_for_default_stream", wait_for_default_stream);
  module.def("make_capsule", [](nb::handle description, nb::object owner) {
    return dlpack::make_capsule(read_description("array", description), std::move(owner));
  });
}

}  // namespace foveal::binding
