// Products of half-precision operands that pass through shared memory.

// Where an element lies among lines of PITCH elements, a power of two. Each line has its 16-byte pieces in
// another order, so that the same piece of eight lines falls into different banks.
template <int PITCH> INLINE u32 swizzled(u32 line, u32 place) {
    constexpr u32 PIECES = PITCH < 64 ? PITCH / 8 : 8;
    return line * PITCH + (place ^ line / (8 / PIECES) % PIECES * 8);
}

// As `copy_async`, for a piece that may pass its array's `end`. The card would read only `count` bytes of it,
// but memcheck takes it to read all.
template <int SIZE, bool reused>
INLINE void copy_async(u16* target, const u16* source, u32 count, const u16* end) {
    if (source + SIZE / 2 <= end) return copy_async<SIZE, reused>(target, source, count);
#pragma unroll 1
    for (u32 i = 0; i < SIZE / 2; i++) target[i] = 2 * i < count ? source[i] : 0;
}

// A half-precision operand in shared memory. Its lines run along the inner axis, or with `across` along its
// rows.
template <int PITCH, bool across> struct Shared {
    const u16* at;

    // 16 rows and 16 inner steps, as the tensor cores take them.
    INLINE void load(u32 (&x)[4], u32 row, u32 k) const {
        u32 line = threadIdx.x % 8;
        row += threadIdx.x & 8;
        k += (threadIdx.x & 16) / 2;
        load_matrices<across>(
            x, at + (across ? swizzled<PITCH>(k + line, row) : swizzled<PITCH>(row + line, k)));
    }
};

// Adds to two 16 x 8 results the product of two things that `Shared::load` gave.
template <Mma mma> INLINE void multiply_16(float (&left)[4], float (&right)[4], u32 (&a)[4], u32 (&b)[4]) {
    mma(left, a[0], a[1], a[2], a[3], b[0], b[2]);
    mma(right, a[0], a[1], a[2], a[3], b[1], b[3]);
}

// One warp's ROWS x COLUMNS of a product of operands in shared memory.
template <int ROWS, int COLUMNS, Mma mma> struct StagedTile {
    float sums[ROWS / 16][COLUMNS / 8][4] = {};

    template <class A, class B> INLINE void multiply(A left, B right, u32 row, u32 column, u32 k) {
        u32 a[ROWS / 16][4], b[4];
#pragma unroll
        for (int i = 0; i < ROWS / 16; i++) left.load(a[i], row + 16 * i, k);
#pragma unroll
        for (int j = 0; j < COLUMNS / 16; j++) {
            right.load(b, column + 16 * j, k);
#pragma unroll
            for (int i = 0; i < ROWS / 16; i++) multiply_16<mma>(sums[i][2 * j], sums[i][2 * j + 1], a[i], b);
        }
    }

    INLINE void spill(float* tile, u32 pitch, u32 lane) {
#pragma unroll
        for (int r = 0; r < ROWS / 8; r++) {
#pragma unroll
            for (int j = 0; j < COLUMNS / 8; j++) {
                Pack<float, 2> pair{{sums[r / 2][j][r % 2 * 2], sums[r / 2][j][r % 2 * 2 + 1]}};
                *(Pack<float, 2>*)(tile + (8 * r + lane / 4) * pitch + 8 * j + lane % 4 * 2) = pair;
            }
        }
    }
};

// Runs `use(slot, at)` for `at` from `start` to `end`, while `fetch(slot, at)` fills the other slots ahead of
// it.
template <int SLOTS, int STEP, class Index, class Fetch, class Use>
INLINE void pipeline(Index start, Index end, Fetch fetch, Use use) {
#pragma unroll 1
    for (int slot = 0; slot < SLOTS; slot++) {
        if (start + slot * STEP < end) fetch(slot, start + slot * STEP);
        commit_copies();
    }
    u32 slot = 0;
    for (Index at = start; at < end; at += STEP) {
        await_copies<SLOTS - 1>();
        __syncthreads();
        use(slot, at);
        if (at + SLOTS * STEP < end) {
            __syncthreads();
            fetch(slot, at + SLOTS * STEP);
        }
        commit_copies();
        slot = slot + 1 == SLOTS ? 0 : slot + 1;
    }
}
