// The tensor cores of sm_80 and later, and the instructions that feed them from shared memory.

typedef void (*Mma)(float (&)[4], u32, u32, u32, u32, u32, u32);

#if __CUDA_ARCH__ >= 800
#define MMA(name, shape_and_types)                                                    \
    INLINE void name(float (&c)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) { \
        asm("mma.sync.aligned." shape_and_types                                       \
            ".f32 "                                                                   \
            "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"         \
            : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                          \
            : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));                  \
    }
MMA(mma_tf32, "m16n8k8.row.col.f32.tf32.tf32")
MMA(mma_bfloat16, "m16n8k16.row.col.f32.bf16.bf16")
MMA(mma_float16, "m16n8k16.row.col.f32.f16.f16")

// Starts to fill SIZE bytes of shared memory: `count` from `source`, and the rest with zeros.
template <int SIZE, bool reused> INLINE void copy_async(void* target, const void* source, u32 count) {
    u32 address = __cvta_generic_to_shared(target);
    if (reused)
        asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(address), "l"(source), "n"(SIZE),
                     "r"(count)
                     : "memory");
    else
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(source), "r"(count)
                     : "memory");
}

// Ends a group of copies, which may be empty.
INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's groups but the last few.
template <int LAST> INLINE void await_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(LAST) : "memory");
}

// Four 8 x 8 matrices. Each lane points to one of their rows.
template <bool transposed> INLINE void load_matrices(u32 (&x)[4], const u16* row) {
    u32 address = __cvta_generic_to_shared(row);
    if (transposed)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
                     : "r"(address)
                     : "memory");
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
                     : "r"(address)
                     : "memory");
}
#endif
