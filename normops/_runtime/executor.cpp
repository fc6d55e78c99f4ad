// The C++ executor: replays the launch plans that Python makes. It knows no norm.
//
// Each kernel here stands above a Python kernel for the same op and key, and hands it every call
// that is not a plain one. Python is reached only through dispatcher ops, so nothing here holds a
// Python object or the GIL. Globals are leaked on purpose: threads may outlive their destructors.

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty_strided_ops.h>
#include <c10/core/DeviceGuard.h>
#include <dlfcn.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include <bit>

namespace normops {

using at::Tensor;
using c10::IValue;
using Ints = std::vector<int64_t>;
using Stack = torch::jit::Stack;
using Values = c10::SmallVector<IValue, 40>;  // by slot: the op's arguments, then allocations
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

constexpr int64_t kAbsent = -1;
constexpr uintptr_t kAlignment = 16;
constexpr size_t kPlansPerGeneration = 4096;

// Python sends each of these records as a tuple of (name, value) pairs, and `fields` looks its
// members up by name. The named tuples in `_planner/plan.py` say what they mean.

template <class T>
void parse(const IValue& from, T& to);

struct Record {
  const IValue& pairs;

  template <class T>
  void read(std::string_view name, T& to) const {
    for (const auto& pair : pairs.toTupleRef().elements())
      if (const auto& both = pair.toTupleRef().elements(); both[0].toStringRef() == name)
        return parse(both[1], to);
    TORCH_INTERNAL_ASSERT(false, "normops: a plan has no field ", name);
  }
};

#define READ(field) from.read(#field, field)

struct Allocation {
  Ints shape, strides;
  int64_t dtype;
  void fields(Record from) { READ(shape), READ(strides), READ(dtype); }
};

struct Copy {
  int64_t target, source;
  void fields(Record from) { READ(target), READ(source); }
};

struct Launch {
  int64_t function, grid, threads, shared, attributes, attribute_count;
  Ints pointers;
  Ints tail;  // the parameters after the pointers and scalars
  void fields(Record from) {
    READ(function), READ(grid), READ(threads), READ(shared);
    READ(attributes), READ(attribute_count), READ(pointers), READ(tail);
  }
};

struct Derivative {
  IValue op;
  int64_t result;
  Ints inputs, saved, scalars;
  std::vector<IValue> constants;
  std::vector<Copy> copies;
  void fields(Record from) {
    READ(op), READ(result), READ(inputs), READ(saved), READ(scalars), READ(constants), READ(copies);
  }
};

struct Plan {
  bool declined = false, bumps_versions;
  int64_t counter;
  int64_t context;  // CUDA's primary context, or 0 if Python does the launches
  IValue relayout, python_launches;
  std::vector<Allocation> allocations;
  std::vector<Launch> direct_launches;
  std::vector<Copy> copies_in, copies_out, last_copies;
  Ints scalars, mutated, results;
  std::vector<Derivative> derivatives;
  void fields(Record from) {
    READ(bumps_versions), READ(counter), READ(context), READ(relayout), READ(python_launches);
    READ(allocations), READ(direct_launches), READ(copies_in), READ(copies_out), READ(last_copies);
    READ(scalars), READ(mutated), READ(results), READ(derivatives);
  }
};

struct Redirect {
  IValue target;
  int64_t missing, max_rank;
  void fields(Record from) { READ(target), READ(missing), READ(max_rank); }
};

struct Route {
  int64_t planner;
  bool decomposes;  // A declined call goes straight to the op's composite.
  std::optional<Redirect> redirect;
  void fields(Record from) { READ(planner), READ(decomposes), READ(redirect); }
};

template <class T>
void parse(const IValue& from, T& to) {
  if constexpr (std::is_same_v<T, IValue>) {
    to = from;
  } else if constexpr (std::is_integral_v<T>) {
    to = from.to<T>();
  } else if constexpr (requires { to.fields(Record{from}); }) {
    to.fields(Record{from});
  } else if constexpr (requires { to.has_value(); }) {
    if (!from.isNone()) parse(from, to.emplace());
  } else {
    for (const auto& item : from.toTupleRef().elements()) parse(item, to.emplace_back());
  }
}

c10::OperatorHandle find_op(const std::string& name) {
  auto dot = name.find('.');
  auto overload = dot == name.npos ? "" : name.c_str() + dot + 1;
  return c10::Dispatcher::singleton().findSchemaOrThrow(name.substr(0, dot).c_str(), overload);
}

// This is the twin of the function in router.py.
bool has_stray_stride(const Tensor& x) {
  auto n = x.sizes();
  bool has_one = n.size() == 3 && (n[0] == 1 || n[1] == 1 || n[2] == 1);
  return has_one && x.strides() != c10::IntArrayRef({n[1] * n[2], n[2], 1});
}

IValue tuple_of(std::vector<IValue> items) { return c10::ivalue::Tuple::create(std::move(items)); }

bool is_absent(const IValue& value) {
  return value.isNone() || (value.isTensor() && !value.toTensor().defined());
}

Stack call_python(const char* name, Stack stack) {
  find_op(name).redispatchBoxed(c10::DispatchKeySet(), &stack);
  return stack;
}

// Set once by Python.
uint64_t unusual_keys, autograd_keys;
int32_t (*current_stream)(int32_t device, void** stream);

std::atomic<bool> observed;
std::array<std::atomic<int64_t>, 32> counts;

// ---- CUDA

template <class... Parameters>
auto driver(const char* name) {
  return (int (*)(Parameters...))dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
}

void* stream_of(at::Device device) {
  void* stream = nullptr;
  TORCH_CHECK(!current_stream(device.index(), &stream), "normops: no current CUDA stream");
  return stream;
}

// The twin of `context_id` in driver.py.
int64_t context_id(at::Device device) {
  static auto get_context = driver<void*, void**>("cuStreamGetCtx");
  static auto get_id = driver<void*, int64_t*>("cuCtxGetId");
  void* context = nullptr;
  int64_t id = 0;
  if (!get_context(stream_of(device), &context)) get_id(context, &id);
  return id;
}

// ---- The cache

using Key = c10::SmallVector<int64_t, 96>;

// Appends all that a plan may depend on. False for a value that only Python understands.
bool describe(const IValue& value, Key& key) {
  if (is_absent(value)) {
    key.push_back(0);
  } else if (value.isTensor()) {
    const auto& tensor = value.toTensor();
    if (!tensor.has_storage()) return false;
    const void* base = tensor.storage().data();
    auto address = reinterpret_cast<uintptr_t>(base) + tensor.storage_offset() * tensor.itemsize();
    int64_t memory = !base ? 1 : address % kAlignment ? 2 : 3;
    key.push_back(memory | int64_t(tensor.scalar_type()) << 8 | tensor.dim() << 16 |
                  int64_t(tensor.device().type()) << 32 | int64_t(tensor.get_device() + 1) << 40);
    key.append(tensor.sizes().begin(), tensor.sizes().end());
    key.append(tensor.strides().begin(), tensor.strides().end());
  } else if (value.isInt() || value.isBool()) {
    key.append({1, value.isInt() ? value.toInt() : value.toBool()});
  } else if (value.isString()) {
    const auto& text = value.toStringRef();
    key.push_back(text.size() + 1);
    auto start = key.size();
    key.resize(start + (text.size() + 7) / 8);
    text.copy(reinterpret_cast<char*>(key.data() + start), text.size());
  } else if (value.isList()) {
    key.push_back(value.toListRef().size() + 1);
    for (const auto& item : value.toListRef())
      if (!describe(item, key)) return false;
  } else if (!value.isDouble()) {  // A plan serves any float.
    return false;
  }
  return true;
}

// Plans that went unused for a whole generation are dropped. A running call keeps its own alive.
class Cache {
 public:
  using Entry = std::shared_ptr<const Plan>;

  Entry find(const Key& key) {
    std::lock_guard lock(mutex_);
    if (auto found = young_.find(bytes(key)); found != young_.end()) return found->second;
    auto found = old_.find(bytes(key));
    return found == old_.end() ? nullptr : put(key, found->second);
  }

  Entry insert(const Key& key, Entry plan) {
    std::lock_guard lock(mutex_);
    return put(key, std::move(plan));
  }

  void clear() {
    std::lock_guard lock(mutex_);
    young_.clear();
    old_.clear();
  }

 private:
  struct Hash : std::hash<std::string_view> {
    using is_transparent = void;
  };

  static std::string_view bytes(const Key& key) {
    return {reinterpret_cast<const char*>(key.data()), key.size_in_bytes()};
  }

  Entry put(const Key& key, Entry plan) {
    if (young_.size() >= kPlansPerGeneration) old_ = std::exchange(young_, {});
    return young_[std::string(bytes(key))] = std::move(plan);
  }

  std::mutex mutex_;  // No call into Python holds this, so it cannot deadlock with the GIL.
  std::unordered_map<std::string, Entry, Hash, std::equal_to<>> young_, old_;
};

Cache& cache = *new Cache;

// ---- Replay

double scalar_at(const Values& values, int64_t slot) {
  return slot == kAbsent ? 0.0 : values[slot].toDouble();
}

Tensor tensor_at(const Values& values, int64_t slot) {
  return slot == kAbsent || values[slot].isNone() ? Tensor() : values[slot].toTensor();
}

at::MemoryFormat memory_format(const std::string& name) {
  if (name == "contiguous_format") return at::MemoryFormat::Contiguous;
  return name == "channels_last" ? at::MemoryFormat::ChannelsLast
                                 : at::MemoryFormat::ChannelsLast3d;
}

Tensor allocate(at::IntArrayRef shape, at::IntArrayRef strides, at::ScalarType dtype,
                at::Device device) {
  c10::DispatchKeySet backend(c10::computeDispatchKey(dtype, at::kStrided, device));
  return at::_ops::empty_strided::redispatch(backend, c10::fromIntArrayRefUnchecked(shape),
                                             c10::fromIntArrayRefUnchecked(strides), dtype,
                                             at::kStrided, device, false);
}

// The same launch as in `driver.py`.
void launch_directly(const Plan& plan, const Values& values, at::Device device) {
  struct Config {
    unsigned grid[3], block[3], shared;
    void* stream;
    int64_t attributes;
    unsigned attribute_count;
  };
  static auto get_context = driver<void**>("cuCtxGetCurrent");
  static auto set_context = driver<int64_t>("cuCtxSetCurrent");
  static auto explain = driver<int, const char**>("cuGetErrorString");
  static auto launch = driver<Config*, int64_t, void**, void**>("cuLaunchKernelEx");

  void *context = nullptr, *stream = stream_of(device);
  get_context(&context);
  if (!context) set_context(plan.context);

  for (const auto& each : plan.direct_launches) {
    c10::SmallVector<int64_t, 128> parameters;
    for (auto slot : each.pointers)
      parameters.push_back(reinterpret_cast<int64_t>(values[slot].toTensor().const_data_ptr()));
    for (auto slot : plan.scalars)
      parameters.push_back(std::bit_cast<int64_t>(scalar_at(values, slot)));
    parameters.append(each.tail.begin(), each.tail.end());
    size_t size = parameters.size_in_bytes();
    void* extra[] = {(void*)1, parameters.data(), (void*)2, &size, nullptr};
    Config config{{unsigned(each.grid), 1, 1},
                  {unsigned(each.threads), 1, 1},
                  unsigned(each.shared),
                  stream,
                  each.attributes,
                  unsigned(each.attribute_count)};
    if (int code = launch(&config, each.function, nullptr, extra)) {
      const char* message = nullptr;
      explain(code, &message);
      TORCH_CHECK(false, "normops: CUDA error in cuLaunchKernelEx: ", message ? message : "");
    }
  }
}

void launch_in_python(const Plan& plan, const Values& values, at::Device) {
  std::vector<IValue> tensors, scalars;
  for (const auto& value : values) tensors.push_back(is_absent(value) ? IValue() : value);
  for (auto slot : plan.scalars) scalars.emplace_back(scalar_at(values, slot));
  call_python("normops::_launch", {plan.python_launches, tuple_of(tensors), tuple_of(scalars)});
}

void copy(const std::vector<Copy>& copies, const Values& values) {
  for (auto [target, source] : copies) values[target].toTensor().copy_(values[source].toTensor());
}

void replay(const Plan& plan, Values& values) {
  auto device = values[0].toTensor().device();
  c10::DeviceGuard on_device(device);
  at::AutoDispatchBelowADInplaceOrView untracked;
  for (const auto& each : plan.allocations)
    values.emplace_back(allocate(each.shape, each.strides, at::ScalarType(each.dtype), device));
  // A tensor that is copied on write must get its own memory first.
  for (auto slot : plan.mutated) values[slot].toTensor().mutable_data_ptr();
  copy(plan.copies_in, values);
  if (plan.counter != kAbsent) {
    (plan.context ? launch_directly : launch_in_python)(plan, values, device);
    counts.at(plan.counter).fetch_add(1, std::memory_order_relaxed);
  }
  copy(plan.copies_out, values);
}

// This comes after the autograd node has saved its tensors, which a checkpoint may interrupt.
void finish(const Plan& plan, const Values& values) {
  at::AutoDispatchBelowADInplaceOrView untracked;
  copy(plan.last_copies, values);
  for (auto slot : plan.mutated) {
    const auto& tensor = values[slot].toTensor();
    if (plan.bumps_versions && !tensor.is_inference()) torch::autograd::impl::bump_version(tensor);
  }
}

// ---- Autograd

// The twin of `autograd.py`. Its inputs are only those that need a gradient.
struct NormOps : torch::autograd::Function<NormOps> {
  struct Call {
    const Derivative& derivative;
    const Values& values;
  };

  static constexpr bool is_traceable = true;  // Backward is one op, which has a fake kernel.

  static Tensor attach(const Derivative& derivative, const Values& values) {
    for (auto [target, source] : derivative.copies)
      if (needs_grad(values, source))
        torch::autograd::impl::set_gradient_edge(
            values[target].toTensor(),
            torch::autograd::impl::gradient_edge(values[source].toTensor()));
    c10::SmallVector<Tensor, 8> inputs;
    for (auto slot : derivative.inputs)
      if (needs_grad(values, slot)) inputs.push_back(values[slot].toTensor());
    return apply(at::TensorList(inputs), Call{derivative, values});
  }

  static bool needs_grad(const Values& values, int64_t slot) {
    auto tensor = tensor_at(values, slot);
    return tensor.defined() && tensor.requires_grad();
  }

  static Tensor forward(AutogradContext* ctx, at::TensorList, Call call) {
    const auto& derivative = call.derivative;
    variable_list saved;
    for (auto slot : derivative.saved) saved.push_back(tensor_at(call.values, slot));
    ctx->save_for_backward(std::move(saved));
    std::vector<IValue> rest;
    rest.reserve(derivative.scalars.size() + derivative.constants.size() + 2);
    rest.push_back(derivative.op);
    for (auto slot : derivative.scalars) rest.emplace_back(scalar_at(call.values, slot));
    rest.insert(rest.end(), derivative.constants.begin(), derivative.constants.end());
    int64_t wanted = 0, bit = 0;
    for (auto slot : derivative.inputs) wanted |= int64_t(needs_grad(call.values, slot)) << bit++;
    rest.emplace_back(wanted);
    ctx->saved_data["call"] = tuple_of(std::move(rest));
    return call.values[derivative.result].toTensor();
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    const auto& rest = ctx->saved_data["call"].toTupleRef().elements();
    if (rest[0].isNone()) {
      double factor = rest[1].toDouble();
      auto scaled = factor == 1 ? grads[0] : grads[0].mul(factor);
      variable_list results(std::popcount(uint64_t(rest.back().toInt())), scaled);
      results.emplace_back();
      return results;
    }
    Stack stack;
    stack.reserve(32);
    stack.emplace_back(grads[0]);
    for (auto& saved : ctx->get_saved_variables())
      stack.push_back(saved.defined() ? IValue(std::move(saved)) : IValue());
    stack.insert(stack.end(), rest.begin() + 1, rest.end());
    find_op(rest[0].toStringRef()).callBoxed(stack);
    variable_list results;
    for (size_t bit = 0; bit < stack.size(); ++bit)
      if (rest.back().toInt() >> bit & 1) results.push_back(std::move(stack[bit]).toTensor());
    results.emplace_back();  // The Call has no gradient.
    return results;
  }
};

// ---- The dispatcher

class Kernel : public c10::OperatorKernel {
 public:
  Kernel(c10::SafeKernelFunction python, const IValue& route) : python_(std::move(python)) {
    parse(route, route_);
    if (route_.redirect) target_ = find_op(route_.redirect->target.toStringRef());
  }

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    size_t arguments = op.schema().arguments().size();
    bool plain = !(keys.raw_repr() & unusual_keys);
    if (!(plain && (target_ ? redirect(*stack, arguments) : serve(op, keys, *stack, arguments))))
      python_.callBoxed(op, keys, stack);
  }

 private:
  bool redirect(Stack& stack, size_t arguments) const {
    auto& input = stack[stack.size() - arguments].toTensor();
    auto [_, missing, max_rank] = *route_.redirect;
    if (input.dim() > max_rank) return false;
    if (has_stray_stride(input)) input = input.flatten().view(input.sizes());
    auto device = input.device();
    target_->callBoxed(stack);
    while (missing--) stack.emplace_back(allocate({0}, {1}, at::kByte, device));
    return true;
  }

  bool serve(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack& stack,
             size_t arguments) const {
    auto args = torch::jit::last(stack, arguments);
    Key key{route_.planner};
    bool records = false;
    for (const auto& value : args) {
      if (!describe(value, key)) return false;
      if (keys.raw_repr() & autograd_keys && value.isTensor() && value.toTensor().defined()) {
        if (value.toTensor()._fw_grad(0).defined()) return false;
        records |= value.toTensor().requires_grad() && c10::GradMode::is_enabled();
      }
    }
    key.push_back(records);
    if (auto device = args[0].toTensor().device(); device.is_cuda())
      key.push_back(context_id(device));
    auto plan = observed ? nullptr : cache.find(key);
    if (!plan) plan = cache.insert(key, ask_python(args, records));
    if (plan->declined && route_.decomposes && !observed) {
      op.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, stack);
      return true;
    }
    if (plan->declined || (records && plan->derivatives.empty())) return false;

    Values values(args.begin(), args.end());
    if (!plan->relayout.isNone())
      values[0] = values[0].toTensor().contiguous(memory_format(plan->relayout.toStringRef()));
    replay(*plan, values);
    if (records)
      for (const auto& node : plan->derivatives)
        values[node.result] = NormOps::attach(node, values);
    finish(*plan, values);
    torch::jit::drop(stack, arguments);
    for (auto slot : plan->results) stack.emplace_back(tensor_at(values, slot));
    return true;
  }

  Cache::Entry ask_python(at::ArrayRef<IValue> args, bool records) const {
    std::vector<IValue> given;
    for (const auto& value : args) given.push_back(is_absent(value) ? IValue() : value);
    auto data = call_python("normops::_plan", {route_.planner, tuple_of(given), records}).at(0);
    auto plan = std::make_shared<Plan>();
    plan->declined = data.isNone();
    if (!plan->declined) parse(data, *plan);
    return plan;
  }

  c10::SafeKernelFunction python_;
  Route route_;
  std::optional<c10::OperatorHandle> target_;
};

// Returns a handle for `detach`.
int64_t attach(const std::string& name, const std::string& key_name, const IValue& route) {
  struct : c10::WarningHandler {
    void process(const c10::Warning&) override {}
  } ignore;
  c10::WarningUtils::WarningHandlerGuard overriding_is_meant(&ignore);
  auto key = c10::parseDispatchKey(key_name);
  auto kernel = std::make_unique<Kernel>(find_op(name).getComputedKernelForDispatchKey(key), route);
  auto library = std::make_unique<torch::Library>(
      torch::Library::IMPL, name.substr(0, name.find(':')), key, "normops", __LINE__);
  library->impl(name.c_str(), torch::CppFunction::makeFromBoxedFunctor(std::move(kernel)));
  return reinterpret_cast<int64_t>(library.release());
}

// Boxed, because each typed signature would add to the build time.
template <auto function>
void boxed(const c10::OperatorHandle&, Stack* stack) {
  Stack args = std::exchange(*stack, {});
  stack->emplace_back(function(args));
}

template <auto function>
void define(torch::Library& library, const char* schema) {
  library.def(schema, torch::CppFunction::makeFromBoxedFunction<boxed<function>>());
}

IValue configure_op(const Stack& args) {
  unusual_keys = args[0].toInt();
  autograd_keys = args[1].toInt();
  current_stream = reinterpret_cast<decltype(current_stream)>(args[2].toInt());
  return {};
}

IValue attach_op(const Stack& args) {
  return attach(args[0].toStringRef(), args[1].toStringRef(), args[2]);
}

IValue detach_op(const Stack& args) {
  delete reinterpret_cast<torch::Library*>(args[0].toInt());
  return {};
}

IValue observe_op(const Stack& args) {
  observed = args[0].toBool();
  return {};
}

IValue forget_op(const Stack&) {
  cache.clear();
  return {};
}

IValue take_counts_op(const Stack&) {
  std::vector<IValue> taken;
  for (auto& count : counts) taken.emplace_back(count.exchange(0));
  return tuple_of(std::move(taken));
}

TORCH_LIBRARY(normops_executor, library) {
  define<configure_op>(library, "configure(int unusual, int autograd, int stream) -> Any");
  define<attach_op>(library, "attach(str op, str key, Any route) -> Any");
  define<detach_op>(library, "detach(int handle) -> Any");
  define<observe_op>(library, "observe(bool on) -> Any");
  define<forget_op>(library, "forget() -> Any");
  define<take_counts_op>(library, "take_counts() -> Any");
}

}  // namespace normops
