// How one warp multiplies operands in registers. A thread holds a few rows of each, for some inner steps.
//
// The tensor cores fix which lane holds which element, but rows and inner steps may be numbered in any
// order. Here each thread's are neighbours, so that it loads them straight from memory as vectors:
// lane 4g + t has rows [gR, gR + R) and the t-th quarter of the inner steps.

template <int A, int B> struct TensorTile {
    float sums[A / 2][B][4] = {};

    static INLINE u32 row(u32 lane) { return lane / 4 * A; }
    static INLINE u32 column(u32 lane) { return lane / 4 * B; }
    static INLINE u32 quarter(u32 lane) { return lane % 4; }

    // Adds the product of rows 2i and 2i + 1 of `a` with row j of `b`, four words each.
    template <Mma mma> static INLINE void add(float (&c)[4], u32 (&a)[A][4], u32 (&b)[B][4], int i, int j) {
        mma(c, a[2 * i][0], a[2 * i + 1][0], a[2 * i][1], a[2 * i + 1][1], b[j][0], b[j][1]);
        mma(c, a[2 * i][2], a[2 * i + 1][2], a[2 * i][3], a[2 * i + 1][3], b[j][2], b[j][3]);
    }

    INLINE void spill(float* tile, u32 pitch, u32 lane) {
#pragma unroll
        for (int r = 0; r < A; r++) {
            Pack<float, 2 * B> line;
#pragma unroll
            for (int c = 0; c < 2 * B; c++) line.at[c] = sums[r / 2][c % B][r % 2 * 2 + c / B];
            *(Pack<float, 2 * B>*)(tile + (row(lane) + r) * pitch + quarter(lane) * 2 * B) = line;
        }
    }
};

template <int A, int B, Mma mma> struct HalfTile : TensorTile<A, B> {
    template <int R> static INLINE void pair_up(u16 (&x)[R][8], u32 (&words)[R][4]) {
#pragma unroll
        for (int i = 0; i < R * 4; i++)
            words[i / 4][i % 4] = x[i / 4][i % 4 * 2] | u32(x[i / 4][i % 4 * 2 + 1]) << 16;
    }

    INLINE void multiply(u16 (&a)[A][8], u16 (&b)[B][8]) {
        u32 a_words[A][4], b_words[B][4];
        pair_up(a, a_words);
        pair_up(b, b_words);
#pragma unroll
        for (int n = 0; n < A / 2 * B; n++)
            this->template add<mma>(this->sums[n / B][n % B], a_words, b_words, n / B, n % B);
    }
};

// float32 accuracy from three TF32 products. Infinities give NaN here: the caller redoes such results.
template <int A, int B, Mma mma> struct SplitTile : TensorTile<A, B> {
    template <int R> static INLINE void split(float (&x)[R][4], u32 (&high)[R][4], u32 (&low)[R][4]) {
#pragma unroll
        for (int i = 0; i < R * 4; i++) {
            u32 rounded = (bitcast<u32>(x[i / 4][i % 4]) + 0x1000) & 0xffffe000;
            high[i / 4][i % 4] = rounded;
            low[i / 4][i % 4] = bitcast<u32>(x[i / 4][i % 4] - bitcast<float>(rounded));
        }
    }

    INLINE void multiply(float (&a)[A][4], float (&b)[B][4]) {
        u32 a_high[A][4], a_low[A][4], b_high[B][4], b_low[B][4];
        split(a, a_high, a_low);
        split(b, b_high, b_low);
#pragma unroll
        for (int n = 0; n < A / 2 * B; n++) {
            // Tensor cores round sums toward zero, so the running total is kept outside them.
            float part[4] = {};
            this->template add<mma>(part, a_low, b_high, n / B, n % B);
            this->template add<mma>(part, a_high, b_low, n / B, n % B);
            this->template add<mma>(part, a_high, b_high, n / B, n % B);
#pragma unroll
            for (int c = 0; c < 4; c++) this->sums[n / B][n % B][c] += part[c];
        }
    }
};

// Without tensor cores: the lanes form 8 x 4, and each makes A x B results by itself.
template <int A, int B, class T> struct PlainTile {
    T sums[A][B] = {};

    static INLINE u32 row(u32 lane) { return lane / 4 * A; }
    static INLINE u32 column(u32 lane) { return lane % 4 * B; }
    static INLINE u32 quarter(u32) { return 0; }

    INLINE void multiply(T (&a)[A][4], T (&b)[B][4]) {
#pragma unroll
        for (int n = 0; n < A * B; n++) {
            T part = 0;
#pragma unroll
            for (int k = 0; k < 4; k++) part += a[n / B][k] * b[n % B][k];
            sums[n / B][n % B] += part;
        }
    }

    INLINE void spill(T* tile, u32 pitch, u32 lane) {
#pragma unroll
        for (int n = 0; n < A * B; n++)
            tile[(row(lane) + n / B) * pitch + column(lane) + n % B] = sums[n / B][n % B];
    }
};
