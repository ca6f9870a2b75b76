// Each operation reads its arguments, makes a `Call` and finishes it.
#include <unistd.h>

#include <algorithm>
#include <array>

#include "api/append_call.h"
#include "api/attention_call.h"
#include "api/checks.h"
#include "api/messages.h"
#include "api/selection_calls.h"
#include "api/utility_calls.h"
#include "arguments.h"
#include "bindings.h"

namespace foveal::binding {
namespace {

using api::fail;

enum class Purpose : uint8_t { kRun, kAsk, kPlan };

#define FOVEAL_READ_OPTION(type, name) in.read(#name, options.name);

/// The caller's own memory for the first result and for scratch.
struct Memory {
  std::optional<Written> out{};
  std::optional<Written> workspace{};
};

/// These two read an operation's last arguments.
Memory read_out(Arguments& in) {
  Memory memory;
  in.read("out", memory.out);
  in.require_all_read();
  return memory;
}

Memory read_out_and_workspace(Arguments& in) {
  Memory memory;
  in.read("out", memory.out);
  in.read("workspace", memory.workspace);
  in.require_all_read();
  return memory;
}

void raise_pending_signals() {
  // Only the main thread gets signals, and a daemon thread that takes the lock at exit is unwound by force.
  if (gettid() != getpid()) return;
  const nb::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

/// Planning and running differ in what they do with a `Call`, and agree on what it runs in.
template <class Run>
void run_in_context(api::Call& call, Tensors& tensors, std::optional<Workspace> workspace, const Run& run) {
  tensors.mark_written();
  if (call.device().kind == DeviceKind::kCpu) {
    const nb::gil_scoped_release release;
    run(Context{.workspace = workspace, .poll = raise_pending_signals});
  } else {
    void* const stream = tensors.enter_stream(call.device());
    run(Context{.stream = stream, .workspace = workspace});
    tensors.leave_stream(call.device(), stream);
  }
}

Workspace to_workspace(const Tensor& tensor, Device device) {
  if (tensor.dtype != DType::kUInt8) fail<TypeError>("workspace: got ", tensor.dtype, "; expected uint8");
  if (tensor.device != device)
    fail("workspace: got a tensor on device ", tensor.device, "; expected ", device);
  api::require_contiguous("workspace", tensor);
  size_t bytes = 1;
  for (const int64_t size : tensor.shape) bytes *= static_cast<size_t>(size);
  return {tensor.data, bytes};
}

/// Returns the results, or if the caller only asks, the workspace's size and the kernel's name.
nb::object finish(api::Call& call, Purpose purpose, Tensors& tensors, const Memory& memory = {}) {
  const auto& [out, workspace] = memory;
  if (out) call.set_result(0, out->view);
  if (purpose == Purpose::kAsk) return nb::make_tuple(call.workspace_bytes(), call.kernel_name());

  const std::span<api::Call::Result> results = call.results();
  std::array<nb::object, 3> objects = {out ? nb::borrow(out->object) : nb::none()};
  const size_t first_new = out ? 1 : 0;
  for (size_t index = first_new; index < results.size(); ++index) {
    objects[index] = tensors.allocate(results[index].tensor);
  }
  std::optional<Workspace> scratch;
  if (workspace) {
    scratch = to_workspace(workspace->view, call.device());
  } else if (call.device().kind != DeviceKind::kCpu) {
    scratch = tensors.scratch(call.workspace_bytes(), call.device());
  }
  run_in_context(call, tensors, scratch, [&](const Context& context) { call.run(context); });

  for (size_t index = first_new; index < results.size(); ++index) {
    objects[index] = tensors.hand_over(std::move(objects[index]));
  }
  if (results.size() <= 1) return objects[0];
  return results.size() == 2 ? nb::make_tuple(objects[0], objects[1])
                             : nb::make_tuple(objects[0], objects[1], objects[2]);
}

/// Returns the plan and its memory. To plan again, `workspace` is that of the plan among the options.
nb::object make_plan(api::PlanCall& call, Tensors& tensors, const std::optional<Written>& workspace) {
  // At least a byte, by which a graph can refer to the plan.
  const auto bytes = std::max<int64_t>(static_cast<int64_t>(call.workspace_bytes()), 1);
  Tensor memory = workspace ? workspace->view : Tensor(nullptr, DType::kUInt8, {bytes}, call.device());
  const nb::object owner = workspace ? nb::borrow(workspace->object) : tensors.allocate(memory);
  std::optional<Plan> plan;
  run_in_context(call, tensors, to_workspace(memory, call.device()),
                 [&](const Context& context) { plan = call.make_plan(context, !workspace); });
  return nb::make_tuple(nb::cast(std::move(plan).value()), owner);
}

template <class Third, class Options>
nb::object finish_attention(Arguments& in, Purpose purpose, const Tensor& q, const Tensor& k,
                            const Third& third, const Options& options) {
  if (purpose == Purpose::kPlan) {
    const auto schedule = in.keyword<Schedule>("schedule");
    const Memory memory = read_out_and_workspace(in);
    api::PlanCall call(q, k, third, options, schedule);
    return make_plan(call, in.tensors(), memory.workspace);
  }
  const Memory memory = read_out_and_workspace(in);
  api::AttentionCall call(q, k, third, options);
  return finish(call, purpose, in.tensors(), memory);
}

nb::object sparse_attention(Arguments& in, Purpose purpose) {
  const auto q = in.required<Tensor>("q");
  const auto kv = in.required<Tensor>("kv");
  const auto indices = in.required<Tensor>("indices");
  SparseAttentionOptions options;
  FOVEAL_SPARSE_ATTENTION_OPTIONS(FOVEAL_READ_OPTION)
  return finish_attention(in, purpose, q, kv, indices, options);
}

nb::object attention(Arguments& in, Purpose purpose) {
  const auto q = in.required<Tensor>("q");
  const auto k = in.required<Tensor>("k");
  const auto v = in.optional<Tensor>("v");
  AttentionOptions options;
  FOVEAL_ATTENTION_OPTIONS(FOVEAL_READ_OPTION)
  return finish_attention(in, purpose, q, k, v, options);
}

nb::object merge(Arguments& in, Purpose purpose) {
  const auto outs = in.required<std::vector<Tensor>>("outs");
  const auto lses = in.required<std::vector<Tensor>>("lses");
  const auto sums = in.keyword<std::vector<Tensor>>("sums");
  MergeOptions options{.sums = sums};
  in.read("sink", options.sink);
  in.read("base", options.base);
  const Memory memory = read_out(in);
  api::MergeCall call(outs, lses, options, memory.out ? std::optional(memory.out->view.dtype) : std::nullopt);
  return finish(call, purpose, in.tensors(), memory);
}

/// An option that is given once holds for all caches.
template <class Value>
Value for_cache(const char* name, const OneOrMore<Value>& given, size_t index, size_t caches) {
  if (!given.is_list) return given.values.empty() ? Value{} : given.values[0];
  if (given.values.size() != caches)
    fail(name, ": got a list of ", given.values.size(), "; expected ", caches, ", one for each cache");
  return given.values[index];
}

nb::object write_cache(Arguments& in, Purpose purpose) {
  const auto caches = in.required<OneOrMore<Written>>("cache");
  const auto rows = in.required<OneOrMore<Tensor>>("rows");
  const auto slots = in.required<Tensor>("slots");
  if (rows.is_list != caches.is_list) {
    fail<TypeError>("rows: got ", rows.is_list ? "a list; expected a tensor" : "a tensor; expected a list",
                    ", like cache");
  }
  std::vector<CacheWrite> writes(caches.values.size());
  for (size_t index = 0; index < writes.size(); ++index)
    writes[index] = {caches.values[index].view, for_cache("rows", rows, index, writes.size())};
// NOLINTBEGIN(bugprone-macro-parentheses): a type can have none.
#define FOVEAL_READ_FOR_EACH(type, name)                 \
  const auto name = in.keyword<OneOrMore<type>>(#name);  \
  for (size_t index = 0; index < writes.size(); ++index) \
    writes[index].options.name = for_cache(#name, name, index, writes.size());
  // NOLINTEND(bugprone-macro-parentheses)
  FOVEAL_CACHE_OPTIONS(FOVEAL_READ_FOR_EACH)
  in.require_all_read();
  api::WriteCacheCall call(writes, slots);
  return finish(call, purpose, in.tensors());
}

nb::object read_cache(Arguments& in, Purpose purpose) {
  const auto cache = in.required<Tensor>("cache");
  const auto slots = in.required<Tensor>("slots");
  CacheOptions options;
  FOVEAL_CACHE_OPTIONS(FOVEAL_READ_OPTION)
  auto dtype = in.keyword<std::optional<DType>>("dtype");
  const Memory memory = read_out(in);
  if (memory.out && !dtype) dtype = memory.out->view.dtype;
  api::ReadCacheCall call(cache, slots, options, dtype);
  return finish(call, purpose, in.tensors(), memory);
}

nb::object append(Arguments& in, Purpose purpose) {
  const auto v_cache = in.required<Written>("v_cache");
  const auto written_keys = in.optional<Written>("k_cache");
  const auto k_cache = written_keys ? std::optional(written_keys->view) : std::nullopt;
  const auto q = in.required<Tensor>("q");
  const auto v = in.required<Tensor>("v");
  api::AppendOptions options;
  FOVEAL_APPEND_OPTIONS(FOVEAL_READ_OPTION)
  in.require_all_read();
  api::AppendCall call(q, v, v_cache.view, k_cache, options);
  return finish(call, purpose, in.tensors());
}

std::array<Tensor, 3> index_tensors(Arguments& in) {
  return {in.required<Tensor>("q"), in.required<Tensor>("k"), in.required<Tensor>("weights")};
}

IndexOptions index_options(Arguments& in) {
  IndexOptions options;
  FOVEAL_INDEX_OPTIONS(FOVEAL_READ_OPTION)
  return options;
}

nb::object index_scores(Arguments& in, Purpose purpose) {
  const auto [q, k, weights] = index_tensors(in);
  IndexOptions options = index_options(in);
  FOVEAL_SCORE_ROW_OPTIONS(FOVEAL_READ_OPTION)
  const Memory memory = read_out_and_workspace(in);
  api::IndexCall call(q, k, weights, options);
  return finish(call, purpose, in.tensors(), memory);
}

nb::object select_tokens(Arguments& in, Purpose purpose) {
  const auto [q, k, weights] = index_tensors(in);
  const auto count = in.required<int64_t>("count");
  SelectOptions options{.index = index_options(in)};
  in.read("slots", options.slots);
  const Memory memory = read_out_and_workspace(in);
  api::IndexCall call(q, k, weights, count, options);
  return finish(call, purpose, in.tensors(), memory);
}

nb::object top_k(Arguments& in, Purpose purpose) {
  const auto scores = in.required<Tensor>("scores");
  const auto count = in.required<int64_t>("count");
  TopKOptions options;
  FOVEAL_TOP_K_OPTIONS(FOVEAL_READ_OPTION)
  const Memory memory = read_out_and_workspace(in);
  api::TopKCall call(scores, count, options);
  return finish(call, purpose, in.tensors(), memory);
}

/// Each axis follows `like`, as its first position and its size.
nb::object dropout_mask(Arguments& in, Purpose purpose) {
  const Device device = in.required<Tensor>("like").device;
  DropoutMaskOptions options;
  Dims shape;
  for (int64_t* first :
       {&options.first_request, &options.first_head, &options.first_query, &options.first_key}) {
    *first = in.required<int64_t>("first");
    shape.push_back(in.required<int64_t>("size"));
  }
  in.read("dropout", options.dropout);
  in.read("seed", options.seed);
  Tensor mask(nullptr, DType::kBool, shape, device);
  api::DropoutMaskCall call(mask, options);
  nb::object object = in.tensors().allocate(mask);
  finish(call, purpose, in.tensors());
  return in.tensors().hand_over(std::move(object));
}

using Operation = nb::object (*)(Arguments&, Purpose);

void define(nb::module_& module, const char* prefix, const char* name, Operation operation, Purpose purpose) {
  const auto call = [name, operation, purpose](const nb::tuple& positional, const nb::dict& keywords) {
    Arguments in(purpose == Purpose::kPlan ? "plan" : name, positional, keywords);
    try {
      return operation(in, purpose);
    } catch (const TypeError& error) {
      throw TypeError(in.tensors().with_true_type(error.what()));
    }
  };
  module.def(api::text(prefix, name).c_str(), call);
}

}  // namespace

void bind_operations(nb::module_& module) {
  const std::initializer_list<std::pair<const char*, Operation>> operations = {
      {"sparse_attention", sparse_attention},
      {"attention", attention},
      {"merge", merge},
      {"write_cache", write_cache},
      {"read_cache", read_cache},
      {"index_scores", index_scores},
      {"top_k", top_k},
      {"select_tokens", select_tokens}};
  for (const auto& [name, operation] : operations) {
    define(module, "", name, operation, Purpose::kRun);
    define(module, "ask_", name, operation, Purpose::kAsk);
  }
  define(module, "plan_", "sparse_attention", sparse_attention, Purpose::kPlan);
  define(module, "plan_", "attention", attention, Purpose::kPlan);
  define(module, "", "append", append, Purpose::kRun);
  define(module, "", "dropout_mask", dropout_mask, Purpose::kRun);
  module.def("is_index_tensor", [](nb::handle object) {
    if (!is_tensor(object)) return false;
    const DType dtype = Tensors().view("indices", object).dtype;
    return dtype == DType::kInt32 || dtype == DType::kInt64;
  });
}

}  // namespace foveal::binding
