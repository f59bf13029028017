// What every generated kernel may use. It includes no header, so NVRTC alone compiles it.

typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

#define INLINE __device__ __forceinline__

extern __shared__ __align__(1024) char scratch[];

// Neighbouring elements, moved by as few instructions as possible.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
    T at[N];
};

// Small elements travel as whole words: left to itself, the compiler moves at most four elements at once.
template <class T, int N>
INLINE Pack<T, N> load_pack(const T* from) {
    if constexpr (sizeof(T) >= 4 || sizeof(T) * N < 4) {
        return *(const Pack<T, N>*)from;
    } else {
        constexpr int EACH = 4 / sizeof(T), BITS = 8 * sizeof(T);
        auto words = *(const Pack<u32, N / EACH>*)from;
        Pack<T, N> pack;
#pragma unroll
        for (int i = 0; i < N; i++)
            pack.at[i] = T(words.at[i / EACH] >> i % EACH * BITS & ((1u << BITS) - 1));
        return pack;
    }
}

template <class T, int N>
INLINE void store_pack(T* to, Pack<T, N> pack) {
    if constexpr (sizeof(T) >= 4 || sizeof(T) * N < 4) {
        *(Pack<T, N>*)to = pack;
    } else {
        constexpr int EACH = 4 / sizeof(T), BITS = 8 * sizeof(T);
        Pack<u32, N / EACH> words = {};
#pragma unroll
        for (int i = 0; i < N; i++)
            words.at[i / EACH] |= (u32(pack.at[i]) & ((1u << BITS) - 1)) << i % EACH * BITS;
        *(Pack<u32, N / EACH>*)to = words;
    }
}

template <class To, class From>
INLINE To bitcast(From x) {
    To y;
    memcpy(&y, &x, sizeof y);
    return y;
}

template <class To, class From>
INLINE To saturate(From x, To low, To high) {
    return x != x ? To(0) : x <= From(low) ? low : x >= From(high) ? high : To(x);
}

// Half-precision values are kept as their bits.
INLINE float from_bfloat16(u16 x) { return bitcast<float>(u32(x) << 16); }

// The conversion of a pair has four times the throughput of the single one.
INLINE u32 pair_to_bfloat16(float low, float high) {
#if __CUDA_ARCH__ >= 800
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
#else
    auto rounded = [](float x) {
        u32 bits = bitcast<u32>(x);
        return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    };
    return rounded(low) | rounded(high) << 16;
#endif
}

INLINE u16 to_bfloat16(float x) { return pair_to_bfloat16(x, 0); }

INLINE float from_float16(u16 x) {
    float y;
    asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x));
    return y;
}

INLINE u32 pair_to_float16(float low, float high) {
    u32 pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));  // from sm_80 on
    return pair;
}

INLINE u16 to_float16(float x) {
    u16 y;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y) : "f"(x));
    return y;
}

// The compiler's division branches, which keeps neighbouring elements from overlapping. This one differs
// from it only in rounding, for tiny quotients and for those all but halfway between two floats.
INLINE float divide(float a, float b) {
    // Scaling keeps the inverse and the remainder from underflowing.
    float scale = fabsf(b) > 0x1p126f ? 0.25f : fminf(fabsf(a), fabsf(b)) < 0x1p-100f ? 0x1p50f : 1.0f;
    float inverse;
    a *= scale;
    b *= scale;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(b));
    float rough = a * inverse, refined = fmaf(fmaf(-rough, b, a), inverse, rough);
    return refined == refined ? copysignf(refined, rough) : rough;
}

// `1 / (1 + x)` for an `x` that is not negative, to within a unit in the last place. Scaling keeps denormals.
INLINE float inverse_of_one_plus(float x) {
    float inverse;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(fmaf(x, 0.25f, 0.25f)));
    return 0.25f * inverse;
}

template <class T>
INLINE T larger(T a, T b) {
    return a > b || a != a ? a : b;
}
template <class T>
INLINE T smaller(T a, T b) {
    return a < b || a != a ? a : b;
}

#if __CUDA_ARCH__ >= 800
template <>
INLINE float larger(float a, float b) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}
template <>
INLINE float smaller(float a, float b) {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}
#endif

// A graph may start a kernel while the ones before it still run. This waits for their results, then lets
// the next kernels start. No pointer is `__restrict__`, as that would let loads move above the wait.
INLINE void await_inputs() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Combines `x`, in a fixed order, over the threads of a warp that differ in the bits from `step` up to
// `span`.
template <class T, int N, class Combine>
INLINE void within_warp(T (&x)[N], u32 step, u32 span, Combine combine) {
#pragma unroll
    for (u32 bit = 1; bit < 32; bit *= 2) {
        if (bit < step || bit >= span) continue;
#pragma unroll
        for (int i = 0; i < N; i++) x[i] = combine(x[i], T(__shfl_xor_sync(~0u, x[i], bit)));
    }
}

// The same over a block. The first of those threads gets the result, and with `everyone` the others do too.
template <class T, int N, class Combine>
INLINE void across_lanes(T (&x)[N], u32 step, u32 span, u32 threads, bool everyone, Combine combine) {
    within_warp(x, step, span, combine);
    u32 warp_step = step < 32 ? 32 : step;
    if (span <= warp_step) return;
    T* shared = (T*)scratch;
#pragma unroll
    for (int i = 0; i < N; i++) shared[i * threads + threadIdx.x] = x[i];
    __syncthreads();
    u32 first = threadIdx.x & ~(span - warp_step);
    if (step == 1) {  // every lane of a warp holds the same, so each fetches one warp's result
#pragma unroll
        for (int i = 0; i < N; i++) x[i] = shared[i * threads + (first & ~31u) + threadIdx.x * 32 % span];
        within_warp(x, 1, span / 32, combine);
    } else if (everyone || first == threadIdx.x) {
#pragma unroll
        for (int i = 0; i < N; i++) x[i] = shared[i * threads + first];
        for (u32 other = warp_step; other < span; other += warp_step) {
#pragma unroll
            for (int i = 0; i < N; i++) x[i] = combine(x[i], shared[i * threads + first + other]);
        }
    }
    __syncthreads();
}
