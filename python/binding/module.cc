// The module `foveal._core`: errors, plans and what the build holds.
#include <nanobind/nanobind.h>

#include "api/device.h"
#include "api/messages.h"
#include "bindings.h"
#include "core/kv_format.h"
#include "foveal/foveal.h"

namespace foveal::binding {
namespace {

namespace nb = nanobind;

void translate(const std::exception_ptr& exception, void* /*payload*/) {
  try {
    std::rethrow_exception(exception);
  } catch (const ValueError& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
  } catch (const TypeError& error) {
    PyErr_SetString(PyExc_TypeError, error.what());
  }
}

template <class Value, class Convert>
nb::list to_list(const std::vector<Value>& values, const Convert& convert) {
  nb::list list;
  for (const Value& value : values) list.append(convert(value));
  return list;
}

const char* name_of(DeviceKind kind) { return kind == DeviceKind::kCpu ? "cpu" : "cuda"; }

void bind_plan(nb::module_& module) {
  nb::class_<Plan>(module, "Plan")
      .def_prop_ro("schedule", [](const Plan& plan) { return nb::str(api::text(plan.schedule()).c_str()); })
      .def_prop_ro("kernel", &Plan::kernel)
      .def("become", [](Plan& plan, const Plan& later) { plan = later; })
      .def("loads", [](const Plan& plan) { return to_list(plan.loads(), [](int64_t load) { return load; }); })
      .def("items", [](const Plan& plan) {
        return to_list(plan.items(), [](const PlanItem& item) {
          return nb::make_tuple(item.worker, item.request, item.kv_head, item.row_begin, item.row_end,
                                item.key_begin, item.key_end);
        });
      });
}

void bind_system(nb::module_& module) {
  module.attr("version") = version();
  module.def("devices", [] {
    return to_list(devices(), [](const DeviceInfo& info) {
      return nb::make_tuple(name_of(info.device.kind), info.device.index, info.name.c_str(),
                            info.architecture.c_str(), info.processors, info.shared_bytes, info.memory_bytes);
    });
  });
  module.def("kernels", [] {
    return to_list(kernels(), [](const KernelInfo& info) {
      const nb::object last = info.last_architecture ? nb::cast(*info.last_architecture) : nb::none();
      return nb::make_tuple(info.name.c_str(), info.operation.c_str(), info.supports.c_str(),
                            name_of(info.device), info.first_architecture, last);
    });
  });
  module.def("format_widths", [] {
    nb::dict widths;
    for (size_t index = 1; index < api::kFormatNames.size(); ++index) {
      widths[api::text(api::kFormatNames[index]).c_str()] =
          core::packed_layout(static_cast<KvFormat>(index)).width;
    }
    return widths;
  });
  module.def("why_no_gpu", [] { return nb::str(api::why_no_gpu().c_str()); });
  module.def("cuda_architectures", [] {
    return to_list(cuda_architectures(), [](const std::string& name) { return nb::str(name.c_str()); });
  });
}

}  // namespace
}  // namespace foveal::binding

NB_MODULE(_core, module) {
  // A plan that a program's globals or a framework's cache still hold at exit is no leak of ours.
  nanobind::set_leak_warnings(false);
  nanobind::register_exception_translator(foveal::binding::translate);
  foveal::binding::bind_plan(module);
  foveal::binding::bind_system(module);
  foveal::binding::bind_devices(module);
  foveal::binding::bind_operations(module);
}
