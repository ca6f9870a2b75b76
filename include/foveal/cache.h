// Writing and reading caches. Neither needs a workspace.
#pragma once

#include <span>

#include "foveal/context.h"
#include "foveal/options.h"
#include "foveal/tensor.h"
#include "foveal/types.h"

namespace foveal {

#define FOVEAL_CACHE_OPTIONS(OPTION) \
  OPTION(KvFormat, kv_format)        \
  OPTION(NumberOrTensor<double>, scale) /* Of a plain e4m3 cache: a number or `[heads]`. */

struct CacheOptions {
  FOVEAL_CACHE_OPTIONS(FOVEAL_DECLARE_OPTION)
};

/// Quantises `rows` and scatters them. A slot outside the cache is skipped.
void write_cache(const Tensor& cache, const Tensor& rows, const Tensor& slots,
                 const CacheOptions& options = {}, const Context& context = {});

struct CacheWrite {
  Tensor cache;
  Tensor rows;
  CacheOptions options{};
};

/// The same for several caches that share their slots, such as keys and values, in one launch.
void write_cache(std::span<const CacheWrite> writes, const Tensor& slots, const Context& context = {});

/// Gathers into `rows` and dequantises. A slot outside the cache gives zeros.
void read_cache(const Tensor& cache, const Tensor& slots, const Tensor& rows,
                const CacheOptions& options = {}, const Context& context = {});

}  // namespace foveal
