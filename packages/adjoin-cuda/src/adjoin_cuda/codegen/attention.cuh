// Attention without the matrix of scores in memory, and without atomics.
//
// A block of four warps owns 64 queries, or 64 keys, and streams the other side past them in tiles.
// In a result of the tensor cores, lane 4g + t holds rows g and g + 8, and columns 2t and 2t + 1 of every 8.

constexpr int OWN = 64, BLOCK = 128;
#define NEVER bitcast<float>(0xff800000u)

// An array of shape (batch, heads, rows, columns).
template <class T> struct Heads {
    T* at;
    i64 batch, head, row, column;

    INLINE void select(u32 b, u32 h) { at += b * batch + h * head; }
};

// The elements that a row of `width` takes in shared memory.
INLINE constexpr int pitch(int width) { return width <= 16 ? 16 : width <= 32 ? 32 : width <= 64 ? 64 : 128; }

// D and DV are the head sizes rounded up to 16, and TILE rows of the other side are streamed at a time.
template <int D, int DV, int TILE, bool causal, bool masked, Mma mma, u16 (*narrow)(float),
          float (*widen)(u16)>
struct Attention {
    int heads, queries, keys, d, dv;
    float scale;
    Heads<u16> q, k, v, out;
    Heads<float> lse;
    Heads<bool> mask;
    Heads<u16> g, to_q, to_k, to_v;

    static constexpr int P = pitch(D), PV = pitch(DV);

    static INLINE int row_of(int c) { return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + c / 2 * 8; }
    static INLINE int column_of(int j, int c) { return 8 * j + threadIdx.x % 4 * 2 + c % 2; }

    // Picks the block's head, and returns its first row. With `backwards` the last rows go first.
    INLINE int locate(u32 block, int rows, bool backwards) {
        u32 tiles = (rows + OWN - 1) / OWN, b = block / tiles / heads, h = block / tiles % heads;
        q.select(b, h), k.select(b, h), v.select(b, h), out.select(b, h), lse.select(b, h), mask.select(b, h);
        g.select(b, h), to_q.select(b, h), to_k.select(b, h), to_v.select(b, h);
        return (backwards ? tiles - 1 - block % tiles : block % tiles) * OWN;
    }

    template <int ROWS, int WIDTH>
    static INLINE void fetch(u16* tile, Heads<u16> x, int first, int rows, int width) {
#pragma unroll
        for (int start = 0; start < ROWS * WIDTH / 8; start += BLOCK) {
            int row = (start + threadIdx.x) / (WIDTH / 8), column = (start + threadIdx.x) % (WIDTH / 8) * 8;
            bool inside = first + row < rows && column < width;
            if (row < ROWS)
                copy_async<16, false>(tile + swizzled<pitch(WIDTH)>(row, column),
                                      x.at + (inside ? (first + row) * x.row + column : 0), inside * 16);
        }
    }

    template <int WIDTH>
    static INLINE void store(Heads<u16> x, float (&sums)[WIDTH / 8][4], int first, int rows, int width,
                             float upper, float lower) {
#pragma unroll
        for (int n = 0; n < WIDTH / 4; n++) {
            int j = n / 2, c = n % 2 * 2;
            float factor = c ? lower : upper;
            if (first + row_of(c) < rows && 8 * j < width)
                *(u32*)(x.at + (first + row_of(c)) * x.row + column_of(j, c)) =
                    pair(sums[j][c] * factor, sums[j][c + 1] * factor);
        }
    }

    static INLINE u32 pair(float low, float high) { return narrow(low) | u32(narrow(high)) << 16; }

    // s = the warp's rows of `own`, times `other` transposed.
    template <int WIDTH>
    static INLINE void compare(float (&s)[TILE / 8][4], const u16* own, const u16* other) {
        u32 a[4], b[4];
#pragma unroll
        for (int at = 0; at < WIDTH; at += 16) {
            Shared<pitch(WIDTH), false>{own}.load(a, threadIdx.x / 32 * 16, at);
#pragma unroll
            for (int j = 0; j < TILE / 16; j++) {
                Shared<pitch(WIDTH), false>{other}.load(b, 16 * j, at);
                multiply_16<mma>(s[2 * j], s[2 * j + 1], a, b);
            }
        }
    }

    // sums += s times `other`.
    template <int WIDTH>
    static INLINE void mix(float (&sums)[WIDTH / 8][4], float (&s)[TILE / 8][4], const u16* other) {
        u32 a[4], b[4];
#pragma unroll
        for (int j = 0; j < TILE / 16; j++) {
#pragma unroll
            for (int i = 0; i < 4; i++)
                a[i] = pair(s[2 * j + i / 2][i % 2 * 2], s[2 * j + i / 2][i % 2 * 2 + 1]);
#pragma unroll
            for (int n = 0; n < WIDTH / 16; n++) {
                Shared<pitch(WIDTH), true>{other}.load(b, 16 * n, 16 * j);
                multiply_16<mma>(sums[2 * n], sums[2 * n + 1], a, b);
            }
        }
    }

    INLINE bool sees(int query, int key) const {
        if (query >= queries || key >= keys || (causal && key > query)) return false;
        return !masked || mask.at[query * mask.row + key * mask.column];
    }

    // Streams the keys and values that the queries from `first` may see, through `slots`.
    template <class Use> INLINE void over_keys(u16* slots, int first, Use use) const {
        auto fetch_both = [&](u32 slot, int at) {
            fetch<TILE, D>(slots + slot * TILE * (P + PV), k, at, keys, d);
            fetch<TILE, DV>(slots + slot * TILE * (P + PV) + TILE * P, v, at, keys, dv);
        };
        pipeline<2, TILE>(0, causal ? smaller(keys, first + OWN) : keys, fetch_both, [&](u32 slot, int at) {
            use(slots + slot * TILE * (P + PV), slots + slot * TILE * (P + PV) + TILE * P, at);
        });
    }

    INLINE void forward(u32 block) {
        int first = locate(block, queries, true);
        u16* own = (u16*)scratch;
        fetch<OWN, D>(own, q, first, queries, d);
        float sums[DV / 8][4] = {}, top[2] = {NEVER, NEVER}, mass[2] = {};
        over_keys(own + OWN * P, first, [&](const u16* key_tile, const u16* value_tile, int at) {
            float s[TILE / 8][4] = {};
            compare<D>(s, own, key_tile);
#pragma unroll
            for (int r = 0; r < 2; r++) {
                float best[1] = {top[r]};
#pragma unroll
                for (int n = 0; n < TILE / 4; n++) {
                    float& x = s[n / 2][2 * r + n % 2];
                    x = sees(first + row_of(2 * r), at + column_of(n / 2, n)) ? x * scale : NEVER;
                    best[0] = larger(best[0], x);
                }
                within_warp(best, 1, 4, [](float x, float y) { return larger(x, y); });
                float base = best[0] == NEVER ? 0 : best[0], fade = __expf(top[r] - base);
                top[r] = best[0];
                mass[r] *= fade;
#pragma unroll
                for (int n = 0; n < TILE / 4; n++)
                    mass[r] += s[n / 2][2 * r + n % 2] = __expf(s[n / 2][2 * r + n % 2] - base);
#pragma unroll
                for (int n = 0; n < DV / 4; n++) sums[n / 2][2 * r + n % 2] *= fade;
            }
            mix<DV>(sums, s, value_tile);
        });
        within_warp(mass, 1, 4, [](float x, float y) { return x + y; });
        store<DV>(out, sums, first, queries, dv, mass[0] == 0 ? 0 : 1 / mass[0],
                  mass[1] == 0 ? 0 : 1 / mass[1]);
#pragma unroll
        for (int r = 0; r < 2; r++)
            if (first + row_of(2 * r) < queries && threadIdx.x % 4 == 0)
                lse.at[first + row_of(2 * r)] = top[r] + logf(mass[r]);
    }

    // What the gradients need to know about some queries, in shared memory.
    template <int ROWS> struct alignas(16) Queries {
        u16 q[ROWS * P], g[ROWS * PV], out[ROWS * PV];
        float lse[ROWS], mean[ROWS];  // `mean` is g . out: the mean of g . v under the query's weights

        INLINE void fetch(const Attention& a, int first) {
            Attention::fetch<ROWS, D>(q, a.q, first, a.queries, a.d);
            Attention::fetch<ROWS, DV>(g, a.g, first, a.queries, a.dv);
            Attention::fetch<ROWS, DV>(out, a.out, first, a.queries, a.dv);
            if (threadIdx.x < ROWS)
                copy_async<4, true>(lse + threadIdx.x,
                                    a.lse.at + smaller<int>(first + threadIdx.x, a.queries - 1), 4);
        }

        INLINE void find_means() {
            constexpr int LANES = BLOCK / ROWS;
            int row = threadIdx.x / LANES;
            float total[1] = {};
#pragma unroll
            for (int start = 0; start < DV; start += 4 * LANES) {
                int at = swizzled<PV>(row, start + threadIdx.x % LANES * 4);
                auto x = *(Pack<u16, 4>*)(g + at), y = *(Pack<u16, 4>*)(out + at);
#pragma unroll
                for (int i = 0; i < 4; i++) total[0] += widen(x.at[i]) * widen(y.at[i]);
            }
            within_warp(total, 1, LANES, [](float x, float y) { return x + y; });
            if (threadIdx.x % LANES == 0) mean[row] = total[0];
            __syncthreads();
        }
    };

    // Turns a score into its weight, and the weight's gradient into the score's.
    template <int ROWS>
    INLINE void derive(float& score, float& slope, const Queries<ROWS>& known, int first, int row,
                       int key) const {
        float x = sees(first + row, key) ? score * scale : NEVER;
        score = x == NEVER ? 0 : __expf(x - known.lse[row]);
        slope = score * (slope - known.mean[row]);
    }

    INLINE void query_gradient(u32 block) {
        int first = locate(block, queries, true);
        auto& own = *(Queries<OWN>*)scratch;
        own.fetch(*this, first);
        float sums[D / 8][4] = {};
        over_keys((u16*)(&own + 1), first, [&](const u16* key_tile, const u16* value_tile, int at) {
            if (at == 0) own.find_means();
            float s[TILE / 8][4] = {}, slopes[TILE / 8][4] = {};
            compare<D>(s, own.q, key_tile);
            compare<DV>(slopes, own.g, value_tile);
#pragma unroll
            for (int n = 0; n < TILE / 2; n++)
                derive(s[n / 4][n % 4], slopes[n / 4][n % 4], own, first, row_of(n % 4),
                       at + column_of(n / 4, n));
            mix<D>(sums, slopes, key_tile);
        });
        store<D>(to_q, sums, first, queries, d, scale, scale);
    }

    INLINE void key_gradients(u32 block) {
        int first = locate(block, keys, false);
        u16 *own_k = (u16*)scratch, *own_v = own_k + OWN * P;
        auto* slots = (Queries<TILE>*)(own_v + OWN * PV);
        float k_sums[D / 8][4] = {}, v_sums[DV / 8][4] = {};
        int start = causal ? first : 0;
        if (start < queries) {
            fetch<OWN, D>(own_k, k, first, keys, d);
            fetch<OWN, DV>(own_v, v, first, keys, dv);
        }
        pipeline<2, TILE>(
            start, queries, [&](u32 slot, int at) { slots[slot].fetch(*this, at); },
            [&](u32 slot, int at) {
                auto& other = slots[slot];
                other.find_means();
                float s[TILE / 8][4] = {}, slopes[TILE / 8][4] = {};
                compare<D>(s, own_k, other.q);
                compare<DV>(slopes, own_v, other.g);
#pragma unroll
                for (int n = 0; n < TILE / 2; n++)
                    derive(s[n / 4][n % 4], slopes[n / 4][n % 4], other, at, column_of(n / 4, n),
                           first + row_of(n % 4));
                mix<DV>(v_sums, s, other.g);
                mix<D>(k_sums, slopes, other.q);
            });
        store<D>(to_k, k_sums, first, keys, d, scale, scale);
        store<DV>(to_v, v_sums, first, keys, dv, 1, 1);
    }
};
