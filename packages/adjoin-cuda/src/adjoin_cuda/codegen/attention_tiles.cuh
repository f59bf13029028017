// Attention's tiles in shared memory, and its kinds of product.
//
// In a result of the tensor cores, lane 4g + t holds rows g and g + 8, and columns 2t and 2t + 1 of every 8.

// An array of shape (batch, heads, rows, columns).
template <class T>
struct Heads {
    T* at;
    i64 batch, head, row, column;

    INLINE void select(u32 b, u32 h) { at += b * batch + h * head; }
};

// Starts to copy the rows of `x` from `first` on into `tile`, with zeros past `rows` and `width`.
template <int THREADS, int ROWS, int WIDTH, class Tile, class T>
INLINE void fetch_rows(Tile& tile, Heads<T> x, int first, int rows, int width) {
    constexpr u32 PIECE = 16 / sizeof(T), PIECES = WIDTH / PIECE, STEP = THREADS / PIECES;
    if (THREADS % PIECES == 0 && ROWS % STEP == 0 && first + ROWS <= rows && width == WIDTH) {
        u32 row = threadIdx.x % THREADS / PIECES, column = threadIdx.x % PIECES * PIECE;
        const T* source = x.at + (row * x.row + column) + first * x.row;
#pragma unroll
        for (u32 down = 0; down < ROWS; down += STEP)
            copy_async<16, false>(tile.at(row, column) + down * Tile::LINE, source + down * x.row, 16);
        return;
    }
#pragma unroll
    for (u32 start = 0; start < ROWS * PIECES; start += THREADS) {
        u32 piece = start + threadIdx.x % THREADS, row = piece / PIECES, column = piece % PIECES * PIECE;
        bool inside = first + row < rows && column < width;
        if (row < ROWS)
            copy_async<16, false>(tile.at(row, column), x.at + (inside ? (first + row) * x.row + column : 0),
                                  inside * 16);
    }
}

// Half-precision rows in shared memory. Those longer than 64 are cut in two, and the second halves follow
// all the first.
template <int ROWS, int WIDTH>
struct Tile {
    static constexpr int LINE = WIDTH <= 16 ? 16 : WIDTH <= 32 ? 32 : 64;
    u16 lines[(WIDTH + LINE - 1) / LINE][ROWS * LINE];

    INLINE u16* at(u32 row, u32 column) { return lines[column / LINE] + swizzled<LINE>(row, column % LINE); }
    INLINE u32 address(u32 column) { return __cvta_generic_to_shared(lines[column / LINE]); }
};

// What the half-precision products share.
template <bool is_bfloat16>
struct InHalves {
    using Element = u16;
    static constexpr bool exact = false;
    template <int ROWS, int WIDTH>
    using Rows = Tile<ROWS, WIDTH>;

    static INLINE float widen(u16 x) { return is_bfloat16 ? from_bfloat16(x) : from_float16(x); }
    static INLINE u32 pair(float x, float y) {
        return is_bfloat16 ? pair_to_bfloat16(x, y) : pair_to_float16(x, y);
    }
    static INLINE void put(u16* target, float x, float y) { *(u32*)target = pair(x, y); }

    // Scores as the left operand of a product.
    template <int COUNT>
    struct Weights {
        u32 at[COUNT / 16][4];

        INLINE Weights(float (&s)[COUNT / 8][4]) {
#pragma unroll
            for (int n = 0; n < COUNT / 4; n++)
                at[n / 4][n % 4] = pair(s[n / 2][n % 2 * 2], s[n / 2][n % 2 * 2 + 1]);
        }
    };
};

// For products that are done when their call returns.
struct AtOnce {
    template <int COUNT>
    static INLINE void await(float (&)[COUNT][4]) {}
    static INLINE void publish() {}
};

// Each warp multiplies its own 16 rows.
template <bool is_bfloat16>
struct ByWarps : InHalves<is_bfloat16>, AtOnce {
    static constexpr Mma mma = is_bfloat16 ? mma_bfloat16 : mma_float16;

    // s = the warp's rows of `own`, times `other` transposed.
    template <bool swapped, int OWN, int ROWS, int WIDTH>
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
    template <int ROWS, int WIDTH, class Left>
    static INLINE void mix(float (&sums)[WIDTH / 8][4], Left& weights, Tile<ROWS, WIDTH>& other) {
        constexpr int LINE = Tile<ROWS, WIDTH>::LINE;
        u32 b[4];
#pragma unroll
        for (int j = 0; j < ROWS / 16; j++) {
#pragma unroll
            for (int at = 0; at < WIDTH; at += 16) {
                Shared<LINE, true>{other.lines[at / LINE]}.load(b, at % LINE, 16 * j);
                multiply_16<mma>(sums[at / 8], sums[at / 8 + 1], weights.at[j], b);
            }
        }
    }
};

// float32, as three TF32 products of the operands' halves. The products with a low half are added up apart:
// they are NaN where an operand is infinite.
struct InFloats : AtOnce {
    using Element = float;
    static constexpr bool exact = true;

    template <int ROWS, int WIDTH>
    struct Rows {
        static constexpr int LINE = WIDTH + 4;  // spreads the rows over the banks
        float lines[ROWS * LINE];

        INLINE float* at(u32 row, u32 column) { return lines + row * LINE + column; }
    };

    // A thread's share of 16 rows and 8 inner steps.
    struct Split {
        u32 high[4], low[4];

        // The factor all but rounds. Unlike an addition to the bits, it keeps NaN and never overflows.
        INLINE void set(int i, float x) {
            high[i] = bitcast<u32>(__fmul_rz(x, 1.00035f)) & 0xffffe000;
            low[i] = bitcast<u32>(x - bitcast<float>(high[i]));
        }

        template <class Source>
        INLINE void load(Source& rows, int row, int column) {
            u32 words[4];
            row += threadIdx.x % 16, column += threadIdx.x / 16 % 2 * 4;
            load_matrices<false>(words, (u16*)rows.at(row, column));
#pragma unroll
            for (int i = 0; i < 4; i++) set(i, bitcast<float>(words[i]));
        }
    };

    // The results for 16 rows and 16 columns.
    struct Sums {
        float large[2][4] = {}, small[2][4] = {};

        // With `swapped`, the sums round as they do for `b` times `a`.
        template <bool swapped>
        INLINE void add(Split& a, Split& b) {
            auto multiply = [](float (&c)[2][4], u32 (&x)[4], u32 (&y)[4]) {
                multiply_16<mma_tf32>(c[0], c[1], x, y);
            };
            float part[2][4] = {};  // the cores round sums toward zero, so the total is kept outside them
            multiply(small, swapped ? a.high : a.low, swapped ? b.low : b.high);
            multiply(part, a.high, b.high);
            multiply(small, swapped ? a.low : a.high, swapped ? b.high : b.low);
#pragma unroll
            for (int n = 0; n < 8; n++) large[n / 4][n % 4] += part[n / 4][n % 4];
        }

        INLINE float operator[](int n) const {
            return large[n / 4][n % 4] + (isfinite(small[n / 4][n % 4]) ? small[n / 4][n % 4] : 0);
        }
    };

    // A thread holds the scores of columns 2t and 2t + 1, so those serve as its inner steps t and t + 4.
    template <int COUNT>
    struct Weights {
        Split at[COUNT / 8];

        INLINE Weights(float (&s)[COUNT / 8][4]) {
#pragma unroll
            for (int n = 0; n < COUNT / 2; n++) at[n / 4].set(n % 4, s[n / 4][n % 2 * 2 + n / 2 % 2]);
        }
    };

    static INLINE float widen(float x) { return x; }
    static INLINE void put(float* target, float x, float y) { *(Pack<float, 2>*)target = {{x, y}}; }

    template <bool swapped, int OWN, int ROWS, int WIDTH>
    static INLINE void compare(float (&s)[ROWS / 8][4], Rows<OWN, WIDTH>& own, Rows<ROWS, WIDTH>& other) {
        Sums sums[ROWS / 16];
        Split a, b;
#pragma unroll
        for (int at = 0; at < WIDTH; at += 8) {
            a.load(own, threadIdx.x / 32 * 16, at);
#pragma unroll
            for (int j = 0; j < ROWS / 16; j++) b.load(other, 16 * j, at), sums[j].template add<swapped>(a, b);
        }
#pragma unroll
        for (int n = 0; n < ROWS / 2; n++) s[n / 4][n % 4] = sums[n / 8][n % 8];
    }

    template <int ROWS, int WIDTH>
    static INLINE void mix(float (&totals)[WIDTH / 8][4], Weights<ROWS>& weights, Rows<ROWS, WIDTH>& other) {
        const float* corner = other.at(threadIdx.x % 4 * 2, threadIdx.x % 32 / 4);
#pragma unroll
        for (int at = 0; at < WIDTH; at += 16) {
            Sums sums;
#pragma unroll
            for (int j = 0; j < ROWS / 8; j++) {
                Split b;
#pragma unroll
                for (int i = 0; i < 4; i++) b.set(i, corner[(8 * j + i / 2) * other.LINE + at + i % 2 * 8]);
                sums.add<false>(weights.at[j], b);
            }
#pragma unroll
            for (int n = 0; n < 8; n++) totals[at / 8 + n / 4][n % 4] += sums[n];
        }
    }
};

#if __CUDA_ARCH__ == 900
// Four warps multiply 64 rows together. The other side has 64 rows too, and widths are multiples of 64.
template <bool is_bfloat16>
struct ByGroups : InHalves<is_bfloat16> {
    template <bool swapped, int WIDTH>
    static INLINE void compare(float (&s)[8][4], Tile<BOX, WIDTH>& own, Tile<BOX, WIDTH>& other) {
        open_batch();
#pragma unroll
        for (int at = 0; at < WIDTH; at += 16)
            multiply_64<is_bfloat16>(s[0], descriptor<false>(own.address(at), at % BOX),
                                     descriptor<false>(other.address(at), at % BOX), at > 0);
        close_batch();
    }

    template <int WIDTH, class Left>
    static INLINE void mix(float (&sums)[WIDTH / 8][4], Left& weights, Tile<BOX, WIDTH>& other) {
        pin<WIDTH / 2>(sums[0]);
        open_batch();
#pragma unroll
        for (int j = 0; j < 4; j++) {
#pragma unroll
            for (int at = 0; at < WIDTH; at += BOX)
                multiply_64<is_bfloat16>(sums[at / 8], weights.at[j],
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
