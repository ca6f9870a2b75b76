#pragma once

#include "cuda/ptx/common.cuh"

namespace foveal::cuda::ptx {

struct CachePolicy {};
inline CachePolicy cache_policy(bool /*read_once*/) { return {}; }

template <int kBytes = 16>
void copy_async(SharedAddress target, const void* source, bool present = true, CachePolicy = {}) {
  static_assert(kBytes == 4 || kBytes == 8 || kBytes == 16);
  model::copy_async(target, source, kBytes, present);
}

using model::commit_copies;

template <int kPending = 0>
void wait_for_copies() {
  model::wait_for_copies(kPending);
}

template <int kPending>
void wait_for_copies_if(bool wanted) {
  if (wanted) model::wait_for_copies(kPending);
}

// A prefetch may name any address.
inline void prefetch_to_l2(const void*) {}
inline void prefetch_to_l2_if(bool, const void*) {}

inline void load_global_if(bool wanted, int32_t& value, const void* address) {
  if (wanted) value = *static_cast<const int32_t*>(address);
}

template <class T>
T* opaque(T* address) {
  return address;
}

template <int kWords>
void load_global(uint32_t (&words)[kWords], const uint8_t* address) {
  static_assert(kWords == 2 || kWords % 4 == 0);
  model::require_alignment(address, kWords == 2 ? 8 : 16);
  for (int i = 0; i < kWords; ++i) words[i] = reinterpret_cast<const uint32_t*>(address)[i];
}

template <class T>
T load_shared(SharedAddress address) {
  return *static_cast<const T*>(model::to_generic(address));
}

template <class T>
void store_shared(SharedAddress address, T value) {
  *static_cast<T*>(model::to_generic(address)) = value;
}

template <bool kTranspose = false>
void load_matrices(uint32_t (&fragment)[4], SharedAddress row) {
  model::load_matrices(fragment, row, kTranspose);
}

inline bool can_store_matrices() { return model::architecture() >= 90; }

template <bool kTranspose = false>
void store_matrices(SharedAddress row, const uint32_t (&fragment)[4]) {
  model::store_matrices(row, fragment, kTranspose);
}

}  // namespace foveal::cuda::ptx
