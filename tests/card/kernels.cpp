// Wraps each of torch's CUDA kernels. The real one runs first, against the stand-in driver, for all
// that it does on the host: checks, allocations, launches, waits and the generator's offset. Then
// its device time is booked, and the CPU's kernel fills in the numbers, on the same memory.
#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/cuda/CUDAGeneratorImpl.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>
#include <c10/util/ScopeExit.h>

#include <set>
#include <unordered_set>

#include "simcard.h"

namespace {

using at::Tensor;
using c10::IValue;
using Stack = torch::jit::Stack;
using Names = const std::set<std::string>;

// They move no data.
Names UNTOUCHED = {"resize_", "set_", "record_stream", "view", "as_strided", "_reshape_alias", "unfold",
                   "view_as_real", "view_as_complex", "is_set_to", "_fused_sdp_choice", "is_pinned",
                   "_pin_memory", "_efficientzerotensor", "_nested_view_from_buffer"};
Names EMPTY = {"empty", "empty_strided"};
// The host needs their answer, so the real kernel cannot run.
Names ANSWERED = {"nonzero", "masked_select", "equal", "bincount", "repeat_interleave", "_unique",
                  "_unique2", "unique_dim", "unique_consecutive", "unique_dim_consecutive"};
// They read only as much as they write.
Names GATHERS = {"index", "index_select", "gather", "take", "nll_loss_forward", "nll_loss2d_forward"};
Names SCATTERS = {"index_put_", "_index_put_impl_", "scatter_", "scatter_add_", "index_add_", "index_copy_"};
Names PRODUCTS_OF = {"mm", "bmm", "addmm", "addmm_", "baddbmm", "baddbmm_", "_addmm_activation",
                     "_scaled_mm", "_int_mm", "_grouped_mm"};
Names OVERWRITES = {"copy_", "fill_", "zero_", "normal_", "uniform_", "random_", "bernoulli_"};

const bool has_numbers = std::string(getenv("SIMCARD_MODE") ?: "") == "numbers";
thread_local bool is_inside = false;
std::recursive_mutex lock;
std::unordered_set<const void*> known;  // without numbers: the storages that hold real values

template <class Visit>
void each_tensor(const IValue& value, Visit&& visit) {
  if (value.isTensor()) {
    if (value.toTensor().defined() && value.toTensor().has_storage()) visit(value.toTensor());
  } else if (value.isList()) {
    for (const IValue& each : value.toListRef()) each_tensor(each, visit);
  }
}
const void* place(const Tensor& tensor) { return tensor.storage().data(); }
double bytes_of(const Tensor& tensor) { return std::min(tensor.nbytes(), tensor.storage().nbytes()); }
bool is_cheap(const Tensor& tensor) {
  auto type = tensor.scalar_type();
  return tensor.numel() <= (type == at::kLong || type == at::kInt || type == at::kBool ? 1 << 21 : 1024);
}

// A CPU tensor on the same memory. It leaves a copy-on-write storage as it is.
Tensor on_cpu(const Tensor& tensor) {
  if (!tensor.defined() || !tensor.is_cuda()) return tensor;
  c10::DataPtr data(const_cast<void*>(place(tensor)), c10::kCPU);
  c10::Storage storage({}, tensor.storage().nbytes(), std::move(data), nullptr, false);
  Tensor alias = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU), tensor.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  alias._set_conj(tensor.is_conj()), alias._set_neg(tensor.is_neg());
  return alias;
}
IValue on_cpu(const IValue& value, const at::Generator& generator) {
  if (value.isTensor()) return on_cpu(value.toTensor());
  if (value.isDevice()) return c10::Device(c10::kCPU);
  if (value.isGenerator()) return generator;
  if (!value.isList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const IValue& each : value.toListRef()) list.push_back(on_cpu(each, generator));
  return list;
}

// Runs the CPU's kernels beneath every mode, autograd and autocast, and off the clock.
struct Aside {
  c10::impl::ForceDispatchKeyGuard keys{
      c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
      c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset};
  at::DisableRecordFunctionGuard unrecorded;
  Aside() { simcard_pause(); }
  ~Aside() { simcard_resume(); }
};
struct Inside {
  Inside() { is_inside = true; simcard_move_bytes(false); }
  ~Inside() { is_inside = false; simcard_move_bytes(true); }
};

// A shared processor changes its speed by half within a second. So every few milliseconds, time
// some calls that compute next to nothing, and scale the host's clock by them.
void follow_the_hosts_speed() {
  constexpr double USUAL = 30e-6, EVERY = 2e-3;  // seconds of the simulated host
  static const double slower = atof(getenv("SIMCARD_HOST_SCALE") ?: "1");
  static const Tensor x = at::ones({2, 2}, at::kFloat);
  static double last = 0, seconds = 0;
  auto thread_time = [] { timespec t; clock_gettime(CLOCK_THREAD_CPUTIME_ID, &t); return t.tv_sec + 1e-9 * t.tv_nsec; };
  Counters counters;
  simcard_read(&counters);
  if (counters.now - counters.waited < last + EVERY) return;
  last = counters.now - counters.waited;
  double least = 1;
  for (int round = 0; round < 3; ++round) {
    double start = thread_time();
    for (int n = 0; n < 20; ++n) at::relu(x).view({4}).to(at::kDouble);
    least = std::min(least, thread_time() - start);
  }
  seconds = seconds ? 0.75 * seconds + 0.25 * least : least;
  simcard_scale_host(slower * USUAL / seconds);
}

class Wrapper : public c10::OperatorKernel {
 public:
  Wrapper(c10::SafeKernelFunction real, const c10::OperatorHandle& op) : real_(std::move(real)) {
    const std::string& whole = op.operator_name().name;
    name_ = whole.substr(whole.find("::") + 2);
    is_empty_ = EMPTY.count(name_), is_answered_ = ANSWERED.count(name_);
    is_random_ = op.hasTag(at::Tag::nondeterministic_seeded);
    for (const auto& argument : op.schema().arguments()) {
      bool writes = argument.alias_info() && argument.alias_info()->isWrite();
      writes_.push_back(writes);
      reads_.push_back(!argument.is_out() && !(writes && OVERWRITES.count(name_)));
    }
    for (const auto& result : op.schema().returns()) is_new_.push_back(!result.alias_info());
  }

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    if (is_empty_ || name_ == "_local_scalar_dense") {
      real_.callBoxed(op, keys, stack);
      if (is_empty_ && !has_numbers) forget(stack->back().toTensor());
      return;
    }
    if (is_inside && !is_answered_) return real_.callBoxed(op, keys, stack);
    Stack arguments(stack->end() - writes_.size(), stack->end());
    if (is_answered_ || has_mask(arguments)) return answer(op, arguments, stack);

    at::Generator generator = is_random_ ? generator_of(arguments) : at::Generator();
    uint64_t draw = is_random_ ? generator.current_seed() * 0x9E3779B97F4A7C15 + generator.get_offset() : 0;
    uint64_t before = simcard_launches();
    each_written(arguments, {}, [](const Tensor& t) { t.storage().mutable_data(); });  // ends copy-on-write
    note_accesses(arguments, {});  // now, since the kernel may end by waiting
    {
      Inside inside;
      real_.callBoxed(op, keys, stack);
    }
    std::lock_guard<std::recursive_mutex> held(lock);
    Aside aside;
    if (!has_numbers) follow_the_hosts_speed();
    at::ArrayRef<IValue> results(stack->data() + stack->size() - is_new_.size(), is_new_.size());
    note_accesses({}, results);
    if (const char* race = simcard_race()) TORCH_CHECK(false, race);
    if (uint64_t launches = simcard_launches() - before) book(arguments, results, launches);
    if (has_numbers || can_follow(arguments, results)) {
      try {
        return fill(op, arguments, results, draw);
      } catch (const std::exception&) {
        if (has_numbers) throw;
      }
    }
    each_written(arguments, results, blank);
  }

 private:
  template <class Visit>
  void each_written(const Stack& arguments, at::ArrayRef<IValue> results, Visit&& visit) {
    for (size_t n = 0; n < arguments.size(); ++n) if (writes_[n]) each_tensor(arguments[n], visit);
    for (size_t n = 0; n < results.size(); ++n) if (is_new_[n]) each_tensor(results[n], visit);
  }
  template <class Visit>
  void each_read(const Stack& arguments, Visit&& visit) {
    for (size_t n = 0; n < arguments.size(); ++n) if (reads_[n]) each_tensor(arguments[n], visit);
  }
  void note_accesses(const Stack& arguments, at::ArrayRef<IValue> results) {
    simcard_pause();
    std::set<c10::DeviceIndex> devices;
    auto find = [&](const Tensor& t) { if (t.is_cuda()) devices.insert(t.get_device()); };
    each_read(arguments, find), each_written(arguments, results, find);
    auto note = [&](bool writes) {
      return [&, writes](const Tensor& t) {
        size_t size = t.numel() ? at::detail::computeStorageNbytes(t.sizes(), t.strides(), t.element_size()) : 0;
        auto start = (const char*)place(t) + t.storage_offset() * t.element_size();
        c10::cuda::CUDAGuard guard(*devices.begin());  // the default stream's handle names no device
        simcard_access(c10::cuda::getCurrentCUDAStream().stream(), start, size, writes, name_.c_str());
      };
    };
    if (devices.size() == 1) each_read(arguments, note(false)), each_written(arguments, results, note(true));
    simcard_resume();
  }
  static void forget(const Tensor& tensor) {
    std::lock_guard<std::recursive_mutex> held(lock);
    known.erase(place(tensor));
  }
  static void remember(const Tensor& tensor) {
    if (!has_numbers && tensor.is_cuda() && tensor.nbytes() >= tensor.storage().nbytes()) known.insert(place(tensor));
  }
  // Without numbers, a small result is zero, so that what the host reads of it repeats.
  static void blank(const Tensor& tensor) {
    if (!is_cheap(tensor)) return forget(tensor);
    on_cpu(tensor).zero_();
    remember(tensor);
  }
  bool can_follow(const Stack& arguments, at::ArrayRef<IValue> results) {
    bool can = name_.rfind("_foreach", 0) && name_.rfind("_fused", 0);
    each_read(arguments, [&](const Tensor& t) { can = can && is_cheap(t) && (!t.is_cuda() || known.count(place(t))); });
    each_written(arguments, results, [&](const Tensor& t) { can = can && is_cheap(t); });
    return can;
  }
  bool has_mask(const Stack& arguments) {
    bool has = false;
    if (name_ == "index") each_tensor(arguments[1], [&](const Tensor& t) { has |= t.scalar_type() == at::kBool; });
    return has;
  }
  static at::Generator generator_of(const Stack& arguments) {
    c10::DeviceIndex index = -1;
    for (const IValue& each : arguments) {
      if (each.isGenerator()) return each.toGenerator();
      each_tensor(each, [&](const Tensor& t) { if (t.is_cuda()) index = t.get_device(); });
    }
    return at::cuda::detail::getDefaultCUDAGenerator(index);
  }

  // A draw depends on the CUDA generator's seed and offset alone, as on a card.
  Stack run_on_cpu(const c10::OperatorHandle& op, const Stack& arguments, uint64_t draw) {
    at::Generator generator = at::detail::getDefaultCPUGenerator();
    Tensor state = is_random_ ? generator.get_state() : Tensor();
    if (is_random_) generator.set_current_seed((draw ^ draw >> 32) * 0x9E3779B97F4A7C15 >> 32);
    auto restore = c10::make_scope_exit([&] { if (is_random_) generator.set_state(state); });
    Stack stack;
    for (const IValue& each : arguments) stack.push_back(on_cpu(each, generator));
    if (name_ == "histc") stack[0] = stack[0].toTensor().to(at::kDouble);  // a CPU counts no integers
    if (name_.rfind("native_layer_norm", 0) == 0)  // a card keeps its statistics in float32, and a CPU does not
      for (IValue& each : stack)
        if (each.isTensor() && each.toTensor().defined() && each.toTensor().element_size() == 2) each = each.toTensor().to(at::kFloat);
    op.callBoxed(&stack);
    return stack;
  }
  void fill(const c10::OperatorHandle& op, const Stack& arguments, at::ArrayRef<IValue> results, uint64_t draw) {
    Stack values = run_on_cpu(op, arguments, draw);
    for (size_t n = 0; n < results.size(); ++n) {
      if (!is_new_[n]) continue;
      auto copy = [](const IValue& to, const IValue& from) {
        if (!to.isTensor() || !to.toTensor().defined() || !to.toTensor().numel()) return;
        Tensor target = on_cpu(to.toTensor());
        bool fits = from.isTensor() && from.toTensor().defined() && from.toTensor().numel() == target.numel();
        fits ? target.copy_(from.toTensor().reshape(target.sizes())) : target.zero_();
      };
      if (!results[n].isList()) copy(results[n], values[n]);
      else for (size_t m = 0; m < results[n].toListRef().size(); ++m) copy(results[n].toListRef()[m], values[n].toListRef()[m]);
    }
    each_written(arguments, results, remember);
  }
  void answer(const c10::OperatorHandle& op, const Stack& arguments, Stack* stack) {
    c10::Device device(c10::kCUDA);
    double bytes = 0;
    bool is_real = true;
    std::lock_guard<std::recursive_mutex> held(lock);
    each_read(arguments, [&](const Tensor& t) {
      if (t.is_cuda()) device = t.device(), bytes += bytes_of(t), is_real &= has_numbers || known.count(place(t));
    });
    auto stream = c10::cuda::getCurrentCUDAStream(device.index());
    simcard_work(stream.stream(), OTHER, bytes / simcard_card()->memory, 0);
    stream.synchronize();
    stack->resize(stack->size() - arguments.size());
    if (name_ == "equal" && !is_real) return stack->push_back(true);
    Aside aside;
    for (IValue& each : run_on_cpu(op, arguments, 0)) {
      if (each.isTensor() && each.toTensor().defined()) {
        Tensor result = at::empty(each.toTensor().sizes(), each.toTensor().options().device(device));
        on_cpu(result).copy_(each.toTensor());
        remember(result);
        each = result;
      }
      stack->push_back(std::move(each));
    }
  }

  // The roofline: the longer of a kernel's arithmetic and of moving its tensors once.
  void book(const Stack& arguments, at::ArrayRef<IValue> results, uint64_t launches) {
    const Card& card = *simcard_card();
    double read = 0, written = 0, seconds = 0;
    std::vector<Tensor> inputs;
    Tensor output;
    each_read(arguments, [&](const Tensor& t) { read += bytes_of(t), inputs.push_back(t); });
    each_written(arguments, results, [&](const Tensor& t) { written += bytes_of(t); if (!output.defined()) output = t; });
    Work kind = OTHER;
    if (GATHERS.count(name_)) read = written;
    else if (SCATTERS.count(name_)) written = read -= written;
    else if (PRODUCTS_OF.count(name_)) {
      bool adds = name_.find("add") != std::string::npos;
      const Tensor &a = inputs[adds], &b = inputs[adds + 1];
      double flops = 2.0 * a.numel() * b.size(-1);
      bool is_tf32 = at::globalContext().float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL) == at::Float32Precision::TF32;
      double rate = a.element_size() < 4 ? card.products * 2 / a.element_size() : is_tf32 ? card.products / 2 : card.float32;
      kind = PRODUCTS, seconds = flops / rate;
    } else if (name_.find("attention") != std::string::npos) {
      bool is_backward = name_.find("backward") != std::string::npos, is_causal = false;
      const Tensor &q = inputs[is_backward], &k = inputs[is_backward + 1];
      const auto& declared = real_.opHandle().schema().arguments();
      double keys = k.size(name_.rfind("_scaled_dot", 0) ? -3 : -2);  // the inner kernels take heads after rows
      for (size_t n = 0; n < declared.size(); ++n) {
        const std::string& argument = declared[n].name();
        if (argument == "is_causal") is_causal = arguments[n].toBool();
        if (argument == "custom_mask_type") is_causal = arguments[n].toInt();
        if ((argument == "max_k" || argument == "max_seqlen_k") && arguments[n].isInt() && arguments[n].toInt())
          keys = arguments[n].toInt();
      }
      double flops = (is_backward ? 10.0 : 4.0) * q.numel() * keys / (1 + is_causal);
      double rate = q.element_size() == 4 ? card.float32 : card.attention / (name_.find("efficient") == std::string::npos ? 1 : 2);
      kind = ATTENTION, seconds = flops / rate;
    }
    auto stream = c10::cuda::getCurrentCUDAStream(output.defined() && output.is_cuda() ? output.get_device() : -1);
    c10::cuda::CUDAGuard guard(stream.device());
    simcard_work(stream.stream(), kind, std::max(seconds, (read + written) / card.memory), launches);
  }

  c10::SafeKernelFunction real_;
  std::string name_;
  bool is_empty_, is_answered_, is_random_;
  std::vector<bool> writes_, reads_, is_new_;
};

}  // namespace

extern "C" void simcard_wrap_kernels() {
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const auto& name : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findSchema(name);
    if (!op || name.name.rfind("aten::", 0) || UNTOUCHED.count(name.name.substr(6))) continue;
    if (!op->hasKernelForDispatchKey(c10::DispatchKey::CUDA) && !(name.name == "aten::copy_" && name.overload_name.empty())) continue;
    auto wrapper = std::make_unique<Wrapper>(op->getComputedKernelForDispatchKey(c10::DispatchKey::CUDA), *op);
    auto kernel = c10::KernelFunction::makeFromBoxedFunctor(std::move(wrapper));
    new c10::RegistrationHandleRAII(dispatcher.registerImpl(name, c10::DispatchKey::CUDA, std::move(kernel), std::nullopt, nullptr, "simcard"));
  }
}
