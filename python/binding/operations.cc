// Each operation reads its arguments, makes a `Call` and finishes it.
#include <array>

#include "api/attention_call.h"
#include "api/checks.h"
#include "api/selection_calls.h"
#include "api/utility_calls.h"
#include "arguments.h"
#include "bindings.h"

namespace foveal::binding {
namespace {

using api::fail;

constexpr std::array<std::string_view, 2> kBaseNames = {"e", "2"};

enum class Purpose : uint8_t { kRun, kAsk, kPlan };

/// Planning and running differ in what they do with a `Call`, and agree on what it runs in.
template <class Run>
auto run_in_context(api::Call& call, Tensors& tensors, std::optional<Workspace> workspace, const Run& run) {
  const Context context{tensors.stream(call.device()), workspace};
  if (call.device().kind != DeviceKind::kCpu) return run(context);
  const nb::gil_scoped_release release;
  return run(context);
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
nb::object finish(api::Call& call, Purpose purpose, Tensors& tensors, const std::optional<Given>& out,
                  const std::optional<Given>& workspace = {}) {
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

/// To plan, the schedule follows the call's own arguments, and `workspace` is an earlier plan's memory.
template <class Third, class Options>
nb::object finish_attention(Arguments& in, Purpose purpose, const Tensor& q, const Tensor& k,
                            const Third& third, const Options& options) {
  const std::optional<Given> out = in.optional_output("out");
  std::optional<Given> workspace = in.optional_output("workspace");
  if (purpose != Purpose::kPlan) {
    api::AttentionCall call(q, k, third, options);
    return finish(call, purpose, in.tensors(), out, workspace);
  }
  const std::optional<Schedule> schedule = in.choice<Schedule>("schedule", api::kScheduleNames);
  api::PlanCall call(q, k, third, options, schedule.value_or(Schedule::kAuto));
  Tensor memory =
      workspace ? workspace->view
                : Tensor(nullptr, DType::kUInt8, {static_cast<int64_t>(call.workspace_bytes())}, q.device);
  const nb::object owner = workspace ? nb::borrow(workspace->object) : in.tensors().allocate(memory);
  const Plan plan = run_in_context(call, in.tensors(), to_workspace(memory, q.device),
                                   [&](const Context& context) { return call.make_plan(context); });
  return nb::make_tuple(nb::cast(plan, nb::rv_policy::copy), owner);
}

nb::object sparse_attention(Arguments& in, Purpose purpose) {
  const Tensor q = in.tensor("q");
  const Tensor kv = in.tensor("kv");
  const Tensor indices = in.tensor("indices");
  const SparseAttentionOptions options{.lengths = in.optional_tensor("lengths"),
                                       .scale = in.optional_real("scale"),
                                       .value_dim = in.optional_integer("value_dim"),
                                       .sink = in.optional_tensor("sink"),
                                       .kv_format = in.format("kv_format"),
                                       .extra_kv = in.optional_tensor("extra_kv"),
                                       .extra_indices = in.optional_tensor("extra_indices"),
                                       .extra_lengths = in.optional_tensor("extra_lengths"),
                                       .extra_kv_format = in.format("extra_kv_format"),
                                       .splits = in.optional_integer("splits"),
                                       .batch_invariant = in.flag("batch_invariant"),
                                       .plan = in.plan()};
  return finish_attention(in, purpose, q, kv, indices, options);
}

nb::object attention(Arguments& in, Purpose purpose) {
  const Tensor q = in.tensor("q");
  const Tensor k = in.tensor("k");
  const std::optional<Tensor> v = in.optional_tensor("v");
  const AttentionOptions options{.cu_seqlens_q = in.optional_tensor("cu_seqlens_q"),
                                 .cu_seqlens_k = in.optional_tensor("cu_seqlens_k"),
                                 .seqlens_k = in.optional_tensor("seqlens_k"),
                                 .page_table = in.optional_tensor("page_table"),
                                 .q_offset = in.integer_or_tensor("q_offset"),
                                 .scale = in.optional_real("scale"),
                                 .causal = in.flag("causal"),
                                 .window = in.window(),
                                 .softcap = in.optional_real("softcap").value_or(0),
                                 .alibi_slopes = in.optional_tensor("alibi_slopes"),
                                 .sink = in.optional_tensor("sink"),
                                 .dropout = in.optional_real("dropout").value_or(0),
                                 .seed = in.seed(),
                                 .value_dim = in.optional_integer("value_dim"),
                                 .kv_format = in.format("kv_format"),
                                 .k_scale = in.real_or_tensor("k_scale"),
                                 .v_scale = in.real_or_tensor("v_scale"),
                                 .splits = in.optional_integer("splits"),
                                 .split_size = in.optional_integer("split_size"),
                                 .batch_invariant = in.flag("batch_invariant"),
                                 .plan = in.plan()};
  return finish_attention(in, purpose, q, k, v, options);
}

nb::object merge(Arguments& in, Purpose purpose) {
  const std::vector<Tensor> outs = in.parts("outs");
  const std::vector<Tensor> lses = in.parts("lses");
  const std::vector<Tensor> sums = in.parts("sums");
  const MergeOptions options{.sums = sums,
                             .sink = in.optional_tensor("sink"),
                             .base = in.choice<LogBase>("base", kBaseNames).value_or(LogBase::kE)};
  const std::optional<Given> out = in.optional_output("out");
  api::MergeCall call(outs, lses, options, out ? std::optional(out->view.dtype) : std::nullopt);
  return finish(call, purpose, in.tensors(), out);
}

CacheOptions cache_options(Arguments& in) {
  return {.kv_format = in.format("kv_format"), .scale = in.real_or_tensor("scale")};
}

nb::object write_cache(Arguments& in, Purpose purpose) {
  const Tensor cache = in.tensor("cache", Tensors::Access::kWrite);
  const Tensor rows = in.tensor("rows");
  const Tensor slots = in.tensor("slots");
  const CacheOptions options = cache_options(in);
  api::WriteCacheCall call(cache, rows, slots, options);
  return finish(call, purpose, in.tensors(), {});
}

nb::object read_cache(Arguments& in, Purpose purpose) {
  const Tensor cache = in.tensor("cache");
  const Tensor slots = in.tensor("slots");
  const CacheOptions options = cache_options(in);
  std::optional<DType> dtype = in.dtype();
  const std::optional<Given> out = in.optional_output("out");
  if (out && !dtype) dtype = out->view.dtype;
  api::ReadCacheCall call(cache, slots, options, dtype);
  return finish(call, purpose, in.tensors(), out);
}

/// For the operations that end in `out` and `workspace`.
nb::object finish_selection(api::Call& call, Purpose purpose, Arguments& in) {
  const std::optional<Given> out = in.optional_output("out");
  return finish(call, purpose, in.tensors(), out, in.optional_output("workspace"));
}

IndexOptions index_options(Arguments& in) {
  return {.cu_seqlens_q = in.optional_tensor("cu_seqlens_q"),
          .cu_seqlens_k = in.optional_tensor("cu_seqlens_k"),
          .seqlens_k = in.optional_tensor("seqlens_k"),
          .page_table = in.optional_tensor("page_table"),
          .lengths = in.optional_tensor("lengths"),
          .starts = in.optional_tensor("starts"),
          .k_scale = in.real_or_tensor("k_scale"),
          .kv_format = in.format("kv_format")};
}

nb::object index_scores(Arguments& in, Purpose purpose) {
  const std::array tensors = {in.tensor("q"), in.tensor("k"), in.tensor("weights")};
  const IndexOptions options = index_options(in);
  api::IndexCall call(tensors[0], tensors[1], tensors[2], options);
  return finish_selection(call, purpose, in);
}

nb::object select_tokens(Arguments& in, Purpose purpose) {
  const std::array tensors = {in.tensor("q"), in.tensor("k"), in.tensor("weights")};
  const int64_t count = in.integer("count");
  const SelectOptions options{.index = index_options(in), .slots = in.flag("slots")};
  api::IndexCall call(tensors[0], tensors[1], tensors[2], count, options);
  return finish_selection(call, purpose, in);
}

nb::object top_k(Arguments& in, Purpose purpose) {
  const Tensor scores = in.tensor("scores");
  const int64_t count = in.integer("count");
  const TopKOptions options{.lengths = in.optional_tensor("lengths")};
  api::TopKCall call(scores, count, options);
  return finish_selection(call, purpose, in);
}

/// Its arguments are `like`, the rate, the seed, and then each axis's first position and size.
nb::object dropout_mask(Arguments& in, Purpose purpose) {
  const Device device = in.tensor("like").device;
  DropoutMaskOptions options{.dropout = in.optional_real("dropout").value_or(0), .seed = in.seed()};
  Dims shape;
  for (int64_t* first :
       {&options.first_request, &options.first_head, &options.first_query, &options.first_key}) {
    *first = in.integer("first");
    shape.push_back(in.integer("size"));
  }
  Tensor mask(nullptr, DType::kBool, shape, device);
  api::DropoutMaskCall call(mask, options);
  nb::object object = in.tensors().allocate(mask);
  finish(call, purpose, in.tensors(), {});
  return in.tensors().hand_over(std::move(object));
}

using Operation = nb::object (*)(Arguments&, Purpose);

void define(nb::module_& module, const std::string& name, Operation operation, Purpose purpose) {
  module.def(name.c_str(), [operation, purpose](const nb::args& values) {
    Arguments in(values);
    try {
      return operation(in, purpose);
    } catch (const TypeError& error) {
      throw TypeError(in.tensors().with_true_type(error.what()));
    }
  });
}

}  // namespace

void bind_operations(nb::module_& module) {
  const std::initializer_list<std::pair<std::string, Operation>> operations = {
      {"sparse_attention", sparse_attention},
      {"attention", attention},
      {"merge", merge},
      {"write_cache", write_cache},
      {"read_cache", read_cache},
      {"index_scores", index_scores},
      {"top_k", top_k},
      {"select_tokens", select_tokens}};
  for (const auto& [name, operation] : operations) {
    define(module, name, operation, Purpose::kRun);
    define(module, "ask_" + name, operation, Purpose::kAsk);
  }
  define(module, "plan_sparse_attention", sparse_attention, Purpose::kPlan);
  define(module, "plan_attention", attention, Purpose::kPlan);
  define(module, "dropout_mask", dropout_mask, Purpose::kRun);
  module.def("is_index_tensor", [](nb::handle object) {
    if (!is_tensor(object)) return false;
    const DType dtype = Tensors().view("indices", object).dtype;
    return dtype == DType::kInt32 || dtype == DType::kInt64;
  });
}

}  // namespace foveal::binding
