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

std::string version_text(int version) {
  return std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

std::string explain(cudaError_t status) {
  std::string reason = std::string("CUDA says: ") + cudaGetErrorString(status);
  constexpr int kMajor = CUDART_VERSION / 1000;
  int driver = 0;
  if (cudaDriverGetVersion(&driver) != cudaSuccess || driver / 1000 >= kMajor) return reason;
  const std::string needed = kMajor == 12   ? "525"
                             : kMajor == 13 ? "580"
                                            : "for CUDA " + std::to_string(kMajor);
  return reason + ". This build uses CUDA " + version_text(CUDART_VERSION) + " and needs NVIDIA driver " +
         needed + " or later; " +
         (driver == 0 ? "none is installed" : "the installed one is for CUDA " + version_text(driver));
}

struct Census {
  std::vector<Card> cards;
  std::string why_none;
};

Census take_census() {
  int count = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess || count == 0) {
    cudaGetLastError();
    return {{}, explain(status == cudaSuccess ? cudaErrorNoDevice : status)};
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
  return {found, {}};
}

const Census& census() {
  static const Census taken = take_census();
  return taken;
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

/// Recorded when it is made.
class Event {
 public:
  explicit Event(void* stream = nullptr) {
    check(cudaEventCreate(&event_), "cudaEventCreate");
    check(cudaEventRecord(event_, as_stream(stream)), "cudaEventRecord");
  }
  Event(const Event&) = delete;
  Event& operator=(const Event&) = delete;
  ~Event() { cudaEventDestroy(event_); }

  cudaEvent_t get() const { return event_; }

 private:
  cudaEvent_t event_ = nullptr;
};

constexpr int kCopyColumnsEach = 1024;

/// A row has one warp in each block along y.
__global__ void copy_rows_kernel(const __grid_constant__ core::RowCopy copy) {
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  const int64_t first = blockIdx.x * kCopyWarps + threadIdx.x / kWarpSize;
  for (int64_t row = first; row < copy.rows(); row += gridDim.x * kCopyWarps) {
    copy.write(row, static_cast<int>(blockIdx.y) * kWarpSize + lane_index(),
               static_cast<int>(gridDim.y) * kWarpSize);
  }
}

}  // namespace

const std::vector<Card>& cards() { return census().cards; }

const std::string& why_no_cards() { return census().why_none; }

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
  synchronize(stream);
}

void copy_rows(const core::RowCopy& copy, const core::Target& target) {
  const auto blocks = static_cast<unsigned>(core::lesser<int64_t>(
      core::ceil_div<int64_t>(copy.rows(), kCopyWarps), target.processors * kCopyBlocksPerProcessor));
  // A few long rows, as of scores, are shared out by their columns.
  const unsigned parts = core::lesser<unsigned>(core::ceil_div(copy.width, kCopyColumnsEach),
                                                target.processors * kCopyBlocksPerProcessor / blocks);
  launch<copy_rows_kernel>({dim3(blocks, parts), kCopyWarps * kWarpSize}, target, copy);
}

void synchronize() { check(cudaDeviceSynchronize(), "cudaDeviceSynchronize"); }

void synchronize(void* stream) { check(cudaStreamSynchronize(as_stream(stream)), "cudaStreamSynchronize"); }

bool is_capturing(void* stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  check(cudaStreamIsCapturing(as_stream(stream), &status), "cudaStreamIsCapturing");
  return status != cudaStreamCaptureStatusNone;
}

void order_streams(void* earlier, void* later) {
  check(cudaStreamWaitEvent(as_stream(later), Event(earlier).get()), "cudaStreamWaitEvent");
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
