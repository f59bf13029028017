// Attention's tiles in shared memory, and its two kinds of product.
//
// In a result of the tensor cores, lane 4g + t holds rows g and g + 8, and columns 2t and 2t + 1 of every 8.

// An array of shape (batch, heads, rows, columns).
template <class T>
struct Heads {
    T* at;
    i64 batch, head, row, column;

    INLINE void select(u32 b, u32 h) { at += b * batch + h * head; }
};

// Rows in shared memory. Those longer than 64 are cut in two, and the second halves follow all the first.
template <int ROWS, int WIDTH>
struct Tile {
    static constexpr int LINE = WIDTH <= 16 ? 16 : WIDTH <= 32 ? 32 : 64;
    u16 lines[(WIDTH + LINE - 1) / LINE][ROWS * LINE];

    INLINE u16* at(u32 row, u32 column) { return lines[column / LINE] + swizzled<LINE>(row, column % LINE); }
    INLINE u32 address(u32 column) { return __cvta_generic_to_shared(lines[column / LINE]); }

    // Starts to copy the rows from `first` on, with zeros past `rows` and `width`.
    template <int THREADS>
    INLINE void fetch(Heads<u16> x, int first, int rows, int width) {
        constexpr u32 PIECES = WIDTH / 8, STEP = THREADS / PIECES;
        if (THREADS % PIECES == 0 && ROWS % STEP == 0 && first + ROWS <= rows && width == WIDTH) {
            u32 row = threadIdx.x % THREADS / PIECES, column = threadIdx.x % PIECES * 8;
            const u16* source = x.at + (row * x.row + column) + first * x.row;
#pragma unroll
            for (u32 down = 0; down < ROWS; down += STEP)
                copy_async<16, false>(at(row, column) + down * LINE, source + down * x.row, 16);
            return;
        }
#pragma unroll
        for (u32 start = 0; start < ROWS * PIECES; start += THREADS) {
            u32 piece = start + threadIdx.x % THREADS, row = piece / PIECES, column = piece % PIECES * 8;
            bool inside = first + row < rows && column < width;
            if (row < ROWS)
                copy_async<16, false>(at(row, column), x.at + (inside ? (first + row) * x.row + column : 0),
                                      inside * 16);
        }
    }
};

// Each warp multiplies its own 16 rows.
template <bool is_bfloat16>
struct ByWarps {
    static constexpr Mma mma = is_bfloat16 ? mma_bfloat16 : mma_float16;

    // s = the warp's rows of `own`, times `other` transposed.
    template <int OWN, int ROWS, int WIDTH>
    static INLINE void compare(float (&s)[ROWS / 8][4], Tile<OWN, WIDTH>& own, Tile<ROWS, WIDTH>& other) {
        constexpr int LINE = Tile<ROWS, WIDTH>::LINE;
        u32 a[4], b[4];
#pragma unroll
        for (int n = 0; n < ROWS / 2; n++) s[n / 4][n % 4] = 0;
#pragma unroll
        for (int at = 0; at < WIDTH; at += 16) {
            Shared<LINE, false>{own.lines[at / LINE]}.load(a, threadIdx.x / 32 * 16, at % LINE);
#pragma unroll
            for (int j = 0; j < ROWS / 16; j++) {
                Shared<LINE, false>{other.lines[at / LINE]}.load(b, 16 * j, at % LINE);
                multiply_16<mma>(s[2 * j], s[2 * j + 1], a, b);
            }
        }
    }

    // sums += `weights` times `other`.
    template <int ROWS, int WIDTH>
    static INLINE void mix(float (&sums)[WIDTH / 8][4], u32 (&weights)[ROWS / 16][4],
                           Tile<ROWS, WIDTH>& other) {
        constexpr int LINE = Tile<ROWS, WIDTH>::LINE;
        u32 b[4];
#pragma unroll
        for (int j = 0; j < ROWS / 16; j++) {
#pragma unroll
            for (int at = 0; at < WIDTH; at += 16) {
                Shared<LINE, true>{other.lines[at / LINE]}.load(b, at % LINE, 16 * j);
                multiply_16<mma>(sums[at / 8], sums[at / 8 + 1], weights[j], b);
            }
        }
    }

    template <int COUNT>
    static INLINE void await(float (&)[COUNT][4]) {}
    static INLINE void publish() {}
};

#if __CUDA_ARCH__ == 900
// Four warps multiply 64 rows together. The other side has 64 rows too, and widths are multiples of 64.
template <bool is_bfloat16>
struct ByGroups {
    template <int WIDTH>
    static INLINE void compare(float (&s)[8][4], Tile<BOX, WIDTH>& own, Tile<BOX, WIDTH>& other) {
        open_batch();
#pragma unroll
        for (int at = 0; at < WIDTH; at += 16)
            multiply_64<is_bfloat16>(s[0], descriptor<false>(own.address(at), at % BOX),
                                     descriptor<false>(other.address(at), at % BOX), at > 0);
        close_batch();
    }

    template <int WIDTH>
    static INLINE void mix(float (&sums)[WIDTH / 8][4], u32 (&weights)[4][4], Tile<BOX, WIDTH>& other) {
        pin<WIDTH / 2>(sums[0]);
        open_batch();
#pragma unroll
        for (int j = 0; j < 4; j++) {
#pragma unroll
            for (int at = 0; at < WIDTH; at += BOX)
                multiply_64<is_bfloat16>(sums[at / 8], weights[j],
                                         descriptor<true>(other.address(at), 16 * j));
        }
        close_batch();
    }

    // Comes between a product and any use of its sums, or any change of its operands.
    template <int COUNT>
    static INLINE void await(float (&sums)[COUNT][4]) {
        await_batches<0>();
        pin<4 * COUNT>(sums[0]);
    }

    // Lets the tensor cores see what this thread has copied.
    static INLINE void publish() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
};
#endif
