// The tensor cores of sm_90, which four warps use together and which read shared memory themselves.

constexpr u32 BOX = 64, BOX_BYTES = 2 * BOX * BOX;

// Where 16 inner steps from `k` lie, in lines of 64 half-precision elements that are swizzled by 128 bytes.
// The lines run along the inner axis, or `across` it. Then each 64 rows make a box.
template <bool across>
INLINE u64 descriptor(u32 start, u32 k) {
    constexpr u64 NEXT_BOX = across ? BOX_BYTES / 16 : 1, NEXT_EIGHT_LINES = 8 * 2 * BOX / 16;
    u32 address = (start & 0x3ffff) / 16 + k * (across ? 2 * BOX : 2) / 16;
    return 1ull << 62 | NEXT_EIGHT_LINES << 32 | u32(NEXT_BOX << 16) + address;
}

// Products are started in batches, and run while the threads go on.
INLINE void open_batch() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void close_batch() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all batches but the last few.
template <int LAST>
INLINE void await_batches() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(LAST) : "memory");
}

// Keeps the compiler from moving the uses of some sums across a wait.
template <int COUNT>
INLINE void pin(float* sums) {
#pragma unroll
    for (int i = 0; i < COUNT; i++) asm volatile("" : "+f"(sums[i])::"memory");
}

#define SUMS_4(use, i) use(sums[i]), use(sums[i + 1]), use(sums[i + 2]), use(sums[i + 3])
#define SUMS_16(use, i) SUMS_4(use, i), SUMS_4(use, i + 4), SUMS_4(use, i + 8), SUMS_4(use, i + 12)
#define TYPED_64(type, use, operands, ...)                                                               \
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type                             \
                 " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17,"     \
                 " %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, " operands ";" \
                 : SUMS_16(use, 0), SUMS_16(use, 16)                                                     \
                 : __VA_ARGS__)
#define WGMMA_64(...)                  \
    if constexpr (is_bfloat16)         \
        TYPED_64("bf16", __VA_ARGS__); \
    else                               \
        TYPED_64("f16", __VA_ARGS__)

// Sets 64 x 64 sums to 16 inner steps, or adds those. Both operands' lines run along the inner axis.
template <bool is_bfloat16>
INLINE void multiply_64(float* sums, u64 left, u64 right, bool add) {
    if (add) {
        WGMMA_64("+f", "%32, %33, 1, 1, 1, 0, 0", "l"(left), "l"(right));
    } else {
        WGMMA_64("=f", "%32, %33, 0, 1, 1, 0, 0", "l"(left), "l"(right));
    }
}

// Adds, with the left operand in registers and the right one's lines across the inner axis.
template <bool is_bfloat16>
INLINE void multiply_64(float* sums, const u32 (&a)[4], u64 right) {
    WGMMA_64("+f", "{%32, %33, %34, %35}, %36, 1, 1, 1, 1", "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]),
             "l"(right));
}
