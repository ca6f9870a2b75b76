// All that kernels can ask of the model. The headers in ../include give these CUDA's names and PTX's.
#pragma once

#include <vector_types.h>

#include <cstddef>
#include <cstdint>

#include "foveal/types.h"

struct CUtensorMap;

namespace foveal::model {

/// As on the card, the rank of the block in its cluster stands above bit 24.
using SharedAddress = uint32_t;

/// A `__global__` function, with its template arguments.
struct Kernel {
  const char* name;
  int launches = 0;
};

// special_registers.cc. A thread never sees these change, so the compiler may merge calls.
[[gnu::const]] uint3 thread_index();
[[gnu::const]] uint3 block_index();
[[gnu::const]] dim3 block_size();
[[gnu::const]] dim3 grid_size();
[[gnu::const]] unsigned rank_in_cluster();
[[gnu::const]] unsigned cluster_size();
[[gnu::const]] int architecture();

// scheduler.cc
/// Lets others run. A loop that waits must call it.
void pause();
[[noreturn]] void trap();

// collectives.cc
enum class Shuffle { kIndex, kUp, kDown, kXor };
enum class Reduction { kAdd, kMin, kMax, kOr };
void sync_warp(uint32_t lanes);
uint64_t shuffle(uint32_t lanes, uint64_t value, Shuffle mode, int operand, int width);
uint32_t ballot(uint32_t lanes, bool vote);
int64_t reduce(uint32_t lanes, int64_t value, Reduction reduction);
bool elect();

// named_barriers.cc. `threads` is 0 for the whole block.
/// Returns how many threads voted true.
int sync_barrier(int name, int threads, bool vote);
void arrive_at_barrier(int name, int threads);
void arrive_at_cluster_barrier();
void wait_for_cluster_barrier();

// mbarriers.cc
void init_mbarrier(SharedAddress address, int count);
void arrive_at_mbarrier(SharedAddress address, int times, int expected_bytes);
bool test_mbarrier(SharedAddress address, uint32_t parity);
void wait_for_mbarrier(SharedAddress address, uint32_t parity, const char* name);

// shared_memory.cc
[[gnu::const]] void* dynamic_shared_memory();
[[gnu::const]] SharedAddress to_shared(const void* pointer);
[[gnu::const]] void* to_generic(SharedAddress address);
SharedAddress in_block_of_rank(SharedAddress address, unsigned rank);
void fence_async_proxy();

// global_memory.cc
void wait_for_previous_kernel();

// accesses.cc
void require_alignment(const void* address, size_t alignment);

// copies.cc
void copy_async(SharedAddress target, const void* source, int bytes, bool present);
void commit_copies();
void wait_for_copies(int pending_groups);
/// Unless it `counts`, the arrival is one more than the barrier expects, and so only keeps the phase open.
void arrive_after_copies(SharedAddress barrier, bool counts);

// tma.cc
void copy_box(SharedAddress target, const CUtensorMap& map, SharedAddress barrier, const int* corner,
              int axes);

// transfer.cc
void store_async(SharedAddress target, uint4 value, SharedAddress barrier);
void copy_to_block(SharedAddress target, SharedAddress source, int bytes, SharedAddress barrier);

// warp_matrices.cc
void load_matrices(uint32_t* fragment, SharedAddress row, bool transposes);
void store_matrices(SharedAddress row, const uint32_t* fragment, bool transposes);
void mma(DType type, float* sums, const uint32_t* left, uint32_t right_upper, uint32_t right_lower);

// wgmma.cc
struct ProductShape {
  DType type;
  bool a_is_in_registers;
  bool a_is_mn_major;
  bool b_is_mn_major;
  int columns;

  bool operator==(const ProductShape&) const = default;
};
void fence_products();
void issue_product(ProductShape shape, float* sums, const uint32_t* a_registers, uint64_t a, uint64_t b,
                   bool accumulates);
void commit_products();
void wait_for_products(int pending_groups);

}  // namespace foveal::model
