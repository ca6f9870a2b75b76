// CUDA's vectors, with their alignments.
#pragma once

template <class T>
struct alignas(2 * sizeof(T)) CudaVector2 {
  T x, y;
};

template <class T>
struct alignas(4 * sizeof(T)) CudaVector4 {
  T x, y, z, w;
};

using int2 = CudaVector2<int>;
using uint2 = CudaVector2<unsigned>;
using float2 = CudaVector2<float>;
using int4 = CudaVector4<int>;
using uint4 = CudaVector4<unsigned>;
using float4 = CudaVector4<float>;

struct uint3 {
  unsigned x, y, z;
};

struct dim3 {
  unsigned x, y, z;

  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};
