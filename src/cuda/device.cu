#include <cuda_runtime.h>

#include <map>
#include <mutex>
#include <string>

#include "cuda/device.h"
#include "cuda/launch.cuh"
#include "cuda/ptx/sync.cuh"

namespace foveal::cuda {
namespace {

constexpr int kCopyWarps = 8;
constexpr int kCopyBlocksPerProcessor = 16;
constexpr uint64_t kPoolKeepsBytes = uint64_t{256} << 20;

cudaStream_t as_stream(void* stream) { return static_cast<cudaStream_t>(stream); }

int current_device() {
  int index = 0;
  check(cudaGetDevice(&index), "cudaGetDevice");
  return index;
}

std::vector<Card> find_cards() {
  int count = 0;
  if (cudaGetDeviceCount(&count) != cudaSuccess) {
    cudaGetLastError();
    return {};
  }
  std::vector<Card> found;
  for (int index = 0; index < count; ++index) {
    cudaDeviceProp properties{};
    check(cudaGetDeviceProperties(&properties, index), "cudaGetDeviceProperties");
    const int architecture = 10 * properties.major + properties.minor;
    found.push_back({{.device = {DeviceKind::kCuda, index},
                      .name = properties.name,
                      .architecture = "sm_" + std::to_string(architecture),
                      .processors = properties.multiProcessorCount,
                      .shared_bytes = static_cast<int>(properties.sharedMemPerBlockOptin),
                      .memory_bytes = static_cast<int64_t>(properties.totalGlobalMem)},
                     architecture});
  }
  return found;
}

/// The default pool returns its memory at every synchronisation, and its settings belong to the application.
cudaMemPool_t own_pool() {
  static std::mutex mutex;
  static std::map<int, cudaMemPool_t> pools;
  const int device = current_device();
  const std::lock_guard lock(mutex);
  cudaMemPool_t& pool = pools[device];
  if (pool == nullptr) {
    cudaMemPoolProps properties{};
    properties.allocType = cudaMemAllocationTypePinned;
    properties.location.type = cudaMemLocationTypeDevice;
    properties.location.id = device;
    check(cudaMemPoolCreate(&pool, &properties), "cudaMemPoolCreate");
    uint64_t kept = kPoolKeepsBytes;
    check(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &kept), "cudaMemPoolSetAttribute");
  }
  return pool;
}

/// Recorded on the default stream when it is made.
class Event {
 public:
  Event() {
    check(cudaEventCreate(&event_), "cudaEventCreate");
    check(cudaEventRecord(event_, nullptr), "cudaEventRecord");
  }
  Event(const Event&) = delete;
  Event& operator=(const Event&) = delete;
  ~Event() { cudaEventDestroy(event_); }

  cudaEvent_t get() const { return event_; }

 private:
  cudaEvent_t event_ = nullptr;
};

/// One warp a row.
__global__ void copy_rows_kernel(const __grid_constant__ core::RowCopy copy) {
  ptx::wait_for_previous_kernel();
  const int64_t first = blockIdx.x * kCopyWarps + threadIdx.x / kWarpSize;
  for (int64_t row = first; row < copy.rows(); row += gridDim.x * kCopyWarps) {
    copy.write(row, lane_index(), kWarpSize);
  }
}

}  // namespace

const std::vector<Card>& cards() {
  static const std::vector<Card> found = find_cards();
  return found;
}

int exchange_device(int index) {
  const int previous = current_device();
  // A new thread has no context until it sets a device, and tensor maps need one.
  thread_local bool has_context = false;
  if (previous != index || !has_context) check(cudaSetDevice(index), "cudaSetDevice");
  has_context = true;
  return previous;
}

void restore_device(int index) noexcept { cudaSetDevice(index); }

void* allocate(size_t bytes) {
  void* memory = nullptr;
  check(cudaMalloc(&memory, bytes), "cudaMalloc");
  return memory;
}

void release(void* memory) noexcept { cudaFree(memory); }

void* allocate_in_order(size_t bytes, void* stream) {
  void* memory = nullptr;
  // A graph owns its allocations, and a pool cannot be made during a capture.
  check(is_capturing(stream) ? cudaMallocAsync(&memory, bytes, as_stream(stream))
                             : cudaMallocFromPoolAsync(&memory, bytes, own_pool(), as_stream(stream)),
        "cudaMallocAsync");
  return memory;
}

void release_in_order(void* memory, void* stream) noexcept { cudaFreeAsync(memory, as_stream(stream)); }

void copy_and_wait(void* to, const void* from, size_t bytes, void* stream) {
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, as_stream(stream)), "cudaMemcpyAsync");
  check(cudaStreamSynchronize(as_stream(stream)), "cudaStreamSynchronize");
}

void copy_rows(const core::RowCopy& copy, const core::Target& target) {
  const auto blocks = static_cast<unsigned>(core::lesser<int64_t>(
      core::ceil_div<int64_t>(copy.rows(), kCopyWarps), target.processors * kCopyBlocksPerProcessor));
  launch<copy_rows_kernel>({blocks, kCopyWarps * kWarpSize}, target, copy);
}

void synchronize() { check(cudaDeviceSynchronize(), "cudaDeviceSynchronize"); }

bool is_capturing(void* stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  check(cudaStreamIsCapturing(as_stream(stream), &status), "cudaStreamIsCapturing");
  return status != cudaStreamCaptureStatusNone;
}

void wait_for_default_stream(void* stream) {
  check(cudaStreamWaitEvent(as_stream(stream), Event().get()), "cudaStreamWaitEvent");
}

double time_default_stream(const std::function<void()>& enqueue) {
  const Event start;
  enqueue();
  const Event stop;
  check(cudaEventSynchronize(stop.get()), "cudaEventSynchronize");
  float milliseconds = 0;
  check(cudaEventElapsedTime(&milliseconds, start.get(), stop.get()), "cudaEventElapsedTime");
  return milliseconds * 1e-3;
}

}  // namespace foveal::cuda
