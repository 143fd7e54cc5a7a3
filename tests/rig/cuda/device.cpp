// Gives a CPU build of torch a "cuda" device whose tensors live in host memory.
//
// An operator on that device runs its CPU kernel on aliases of its arguments, after checking what
// CUDA would: that no CPU tensor is among them, and that they are on this process's own GPU.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <torch/library.h>

#include <atomic>
#include <cstring>
#include <optional>
#include <set>

namespace {
using namespace c10;
using at::Tensor;

DeviceIndex own_gpu = 0;
thread_local DeviceIndex current_gpu = 0;  // As in CUDA, a new thread starts on GPU 0.
std::atomic<int64_t> live_bytes = 0, peak_bytes = 0;
std::optional<at::Generator> gpu_generator;

Device checked(DeviceIndex index) {
  index = index < 0 ? current_gpu : index;
  TORCH_CHECK(index == own_gpu, "the rank on cuda:", +own_gpu, " used cuda:", +index);
  return Device(kCUDA, index);
}

// Labels a CPU allocation as the GPU's, and counts it until it is freed.
DataPtr on_gpu(DataPtr memory, int64_t bytes) {
  struct Counted {
    DataPtr memory;
    int64_t bytes;
    ~Counted() { live_bytes -= bytes; }
  };
  peak_bytes = std::max(peak_bytes.load(), live_bytes += bytes);
  void* data = memory.get();
  auto release = [](void* counted) { delete static_cast<Counted*>(counted); };
  return {data, new Counted{std::move(memory), bytes}, release, Device(kCUDA, own_gpu)};
}

struct GPUAllocator : Allocator {
  DataPtr allocate(size_t bytes) override { return on_gpu(GetCPUAllocator()->allocate(bytes), bytes); }
  void copy_data(void* to, const void* from, size_t bytes) const override { memcpy(to, from, bytes); }
} allocator;

// Returns a CPU pointer to a storage's memory, which keeps that storage alive.
DataPtr borrow(const Storage& storage) {
  auto release = [](void* owner) { delete static_cast<Storage*>(owner); };
  return {storage.mutable_data(), new Storage(storage), release, Device(kCPU)};
}

Tensor laid_out_as(const Tensor& model, DataPtr memory, Allocator* owner, DispatchKey key) {
  Storage storage(Storage::use_byte_size_t(), model.storage().nbytes(), std::move(memory), owner, true);
  auto tensor = at::detail::make_tensor<TensorImpl>(std::move(storage), DispatchKeySet(key), model.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(model.sizes(), model.strides(), model.storage_offset());
  return tensor;
}

Tensor host_alias(const Tensor& tensor) {
  if (!tensor.is_cuda()) return tensor;
  return laid_out_as(tensor, borrow(tensor.storage()), GetCPUAllocator(), DispatchKey::CPU);
}

Tensor adopt(const Tensor& result) {
  auto memory = on_gpu(borrow(result.storage()), result.storage().nbytes());
  return laid_out_as(result, std::move(memory), &allocator, DispatchKey::CUDA);
}

template <typename Change>
IValue map_tensors(const IValue& value, Change&& change) {
  if (value.isTensor()) return value.toTensor().defined() ? IValue(change(value.toTensor())) : value;
  if (!value.isList()) return value;
  auto list = value.toList().copy();
  for (size_t i = 0; i < list.size(); i++) list.set(i, map_tensors(list.get(i), change));
  return list;
}

// While it exists, the CPU's random kernels draw from the GPU's generator.
struct GPURandomness {
  at::Generator cpu = at::detail::getDefaultCPUGenerator();
  Tensor cpu_state = cpu.get_state();
  GPURandomness() { cpu.set_state(gpu_generator->get_state()); }
  ~GPURandomness() {
    gpu_generator->set_state(cpu.get_state());
    cpu.set_state(cpu_state);
  }
};

void run_on_host(const OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& name = op.schema().name();
  bool takes_cpu_indices = name == "aten::index" || name == "aten::_index_put_impl_";
  std::vector<std::pair<Tensor, Tensor>> aliases;
  auto to_host = [&](const Tensor& tensor) {
    for (auto& [gpu, host] : aliases)
      if (gpu.is_same(tensor)) return host;
    TORCH_CHECK(tensor.is_cuda() || tensor.dim() == 0 || takes_cpu_indices,
                "Expected all tensors to be on the same device, but ", name, " got cuda and cpu");
    return aliases.emplace_back(tensor, host_alias(tensor)).second;
  };
  size_t first = stack->size() - op.schema().arguments().size();
  for (auto value = stack->begin() + first; value != stack->end(); value++) {
    if (value->isDevice()) checked(value->toDevice().index());
    *value = value->isDevice() ? Device(kCPU) : map_tensors(*value, to_host);
  }
  {
    std::optional<GPURandomness> randomness;
    if (op.hasTag(at::Tag::nondeterministic_seeded)) randomness.emplace();
    op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
  }
  for (auto& [gpu, host] : aliases) {  // The kernel may have resized an `out` argument.
    if (gpu.storage().data() != host.storage().data())
      gpu.unsafeGetTensorImpl()->set_storage_keep_dtype(adopt(host).storage());
    if (gpu.sizes() != host.sizes() || gpu.strides() != host.strides())
      gpu.unsafeGetTensorImpl()->set_sizes_and_strides(host.sizes(), host.strides());
  }
  auto to_gpu = [&](const Tensor& tensor) {
    for (auto& [gpu, host] : aliases)
      if (host.is_same(tensor)) return gpu;
    return adopt(tensor);
  };
  for (auto value = stack->begin() + first; value != stack->end(); value++)
    *value = map_tensors(*value, to_gpu);
}

// These CPU kernels change only a tensor's shape or storage, so they work on any device.
const std::set<std::string> metadata_ops = {
    "aten::view",    "aten::as_strided", "aten::_reshape_alias", "aten::unfold",         "aten::set_",
    "aten::resize_", "aten::is_set_to",  "aten::view_as_real",   "aten::view_as_complex"};

void run_as_it_is(const OperatorHandle& op, torch::jit::Stack* stack) {
  op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
}

Tensor& copy(Tensor& target, const Tensor& source, bool) {
  at::AutoDispatchBelowADInplaceOrView below_autograd;
  host_alias(target).copy_(host_alias(source));
  return target;
}

struct Guard : impl::NoOpDeviceGuardImpl<kCUDA> {
  Device getDevice() const override { return Device(kCUDA, current_gpu); }
  void setDevice(Device device) const override { current_gpu = device.index(); }
  void uncheckedSetDevice(Device device) const noexcept override { setDevice(device); }
  Device exchangeDevice(Device device) const override {
    return Device(kCUDA, std::exchange(current_gpu, device.index()));
  }
  DeviceIndex deviceCount() const noexcept override { return own_gpu + 1; }
  Stream getStream(Device device) const noexcept override { return Stream(Stream::DEFAULT, device); }
  Stream exchangeStream(Stream stream) const noexcept override { return stream; }
  void record(void**, const Stream&, const DeviceIndex, const EventFlag) const override {}
  void block(void*, const Stream&) const override {}
};
C10_REGISTER_GUARD_IMPL(CUDA, Guard);
REGISTER_ALLOCATOR(kCUDA, &allocator);
}  // namespace

namespace at {
struct CUDAHooks : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return false; }
  Allocator* getPinnedMemoryAllocator() const override { return GetCPUAllocator(); }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at

extern "C" {
// Call it once torch has registered its operators. `generator` is a torch.Generator's `_cdata`.
void install(int index, GeneratorImpl* generator) {
  own_gpu = index;
  gpu_generator = at::Generator(intrusive_ptr<GeneratorImpl>::reclaim_copy(generator));
  auto open = [](const char* space) {
    return new torch::Library(torch::Library::IMPL, space, DispatchKey::CUDA, __FILE__, __LINE__);
  };
  auto *aten = open("aten"), *collectives = open("c10d");
  for (auto& name : Dispatcher::singleton().getAllOpNames()) {
    auto op = Dispatcher::singleton().findOp(name);
    auto* library = name.getNamespace() == "aten" ? aten : name.getNamespace() == "c10d" ? collectives : nullptr;
    if (!library || !op || !op->hasKernelForDispatchKey(DispatchKey::CPU)) continue;
    using Kernel = torch::CppFunction;
    library->impl(toString(name).c_str(), metadata_ops.count(name.name)
                                              ? Kernel::makeFromBoxedFunction<&run_as_it_is>()
                                              : Kernel::makeFromBoxedFunction<&run_on_host>());
  }
  aten->impl("copy_", &copy);
}

int exchange_device(int index) { return index < 0 ? current_gpu : std::exchange(current_gpu, index); }
int64_t allocated_bytes() { return live_bytes; }
int64_t most_allocated_bytes() { return peak_bytes; }
void reset_peak() { peak_bytes = live_bytes.load(); }
}
