// Attention without the matrix of scores in memory, and without atomics.
//
// A block of four warps owns 64 queries, or 64 keys, and streams the other side past them in tiles.

#define NEVER bitcast<float>(0xff800000u)

// Its error grows with the argument, but only weights near 1 matter.
INLINE float quick_exp(float x) {
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * 1.4426950408889634f));
    return x;
}

// D and DV are the head sizes, rounded up. With `in_turn`, the queries' gradients are a launch of their own,
// which leaves `mean` and `share` for that of the keys.
template <int D, int DV, int TILE, bool causal, bool masked, bool in_turn, class Cores>
struct Attention {
    using Element = typename Cores::Element;
    using Weights = typename Cores::template Weights<TILE>;
    template <int ROWS, int WIDTH>
    using Rows = typename Cores::template Rows<ROWS, WIDTH>;

    int heads, together, queries, keys, d, dv;
    float scale;
    Heads<Element> q, k, v, out;
    Heads<float> lse, mean;  // `mean` is g . out: the mean of g . v under the query's weights
    Heads<float> share;      // with `Cores::exact`, the factor that undoes the rounding of a large `lse`
    Heads<bool> mask;
    Heads<Element> g, to_q, to_k, to_v;

    static constexpr int OWN = 64, BLOCK = 128;
    using Scores = float[TILE / 8][4];

    static INLINE int row_of(int c) { return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + c / 2 * 8; }
    static INLINE int column_of(int j, int c) { return 8 * j + threadIdx.x % 4 * 2 + c % 2; }

    // Picks the block's head, and returns its first row. A few heads go `together`, as many as the cache
    // holds, so that their longest blocks can all start early. With `backwards` those have the last rows.
    INLINE int locate(u32 block, int rows, bool backwards) {
        u32 tiles = (rows + OWN - 1) / OWN, tile = block / together % tiles;
        u32 head = block / together / tiles * together + block % together, b = head / heads, h = head % heads;
        q.select(b, h), k.select(b, h), v.select(b, h), out.select(b, h), lse.select(b, h), mask.select(b, h);
        g.select(b, h), to_q.select(b, h), to_k.select(b, h), to_v.select(b, h), mean.select(b, h);
        share.select(b, h);
        return (backwards ? tiles - 1 - tile : tile) * OWN;
    }

    template <int WIDTH>
    static INLINE void store(Heads<Element> x, float (&sums)[WIDTH / 8][4], int first, int rows, int width,
                             float upper, float lower) {
#pragma unroll
        for (int n = 0; n < WIDTH / 4; n++) {
            int j = n / 2, c = n % 2 * 2;
            float factor = c ? lower : upper;
            if (first + row_of(c) < rows && 8 * j < width)
                Cores::put(x.at + (first + row_of(c)) * x.row + column_of(j, c), sums[j][c] * factor,
                           sums[j][c + 1] * factor);
        }
    }

    INLINE bool sees(int query, int key) const {
        if (query >= queries || key >= keys || (causal && key > query)) return false;
        return !masked || mask.at[query * mask.row + key * mask.column];
    }

    // Scales the scores of the rows from `first` and the columns from `at`, and hides those that are not
    // seen.
    template <bool owns_keys>
    INLINE void finish_scores(Scores& s, int first, int at) const {
#pragma unroll
        for (int n = 0; n < TILE / 2; n++) s[n / 4][n % 4] = __fmul_rn(s[n / 4][n % 4], scale);
        int query = owns_keys ? at : first, key = owns_keys ? first : at;
        int query_end = query + (owns_keys ? TILE : OWN), key_end = key + (owns_keys ? OWN : TILE);
        if (!masked && query_end <= queries && key_end <= keys && !(causal && key_end - 1 > query)) return;
#pragma unroll
        for (int n = 0; n < TILE / 2; n++) {
            int row = first + row_of(n % 4), column = at + column_of(n / 4, n);
            if (!(owns_keys ? sees(column, row) : sees(row, column))) s[n / 4][n % 4] = NEVER;
        }
    }

    template <int ROWS>
    struct alignas(1024) Keys {
        Rows<ROWS, D> k;
        Rows<ROWS, DV> v;

        INLINE void fetch(const Attention& a, int first) {
            fetch_rows<BLOCK, ROWS, D>(k, a.k, first, a.keys, a.d);
            fetch_rows<BLOCK, ROWS, DV>(v, a.v, first, a.keys, a.dv);
        }
    };

    // What the gradients need to know about some queries. Without `out`, their means are known already.
    template <int ROWS, bool with_out>
    struct alignas(1024) Queries {
        Rows<ROWS, D> q;
        Rows<ROWS, DV> g;
        Rows<with_out ? ROWS : 1, DV> out;
        float lse[ROWS], mean[ROWS], share[ROWS];

        INLINE void fetch(const Attention& a, int first) {
            fetch_rows<BLOCK, ROWS, D>(q, a.q, first, a.queries, a.d);
            fetch_rows<BLOCK, ROWS, DV>(g, a.g, first, a.queries, a.dv);
            if (with_out) fetch_rows<BLOCK, ROWS, DV>(out, a.out, first, a.queries, a.dv);
            if (threadIdx.x >= ROWS) return;
            int query = smaller<int>(first + threadIdx.x, a.queries - 1);
            copy_async<4, true>(lse + threadIdx.x, a.lse.at + query, 4);
            if (!with_out) copy_async<4, true>(mean + threadIdx.x, a.mean.at + query, 4);
            if (!with_out && Cores::exact) copy_async<4, true>(share + threadIdx.x, a.share.at + query, 4);
        }

        INLINE void find_means() {
            constexpr int LANES = BLOCK / ROWS;
            int row = threadIdx.x / LANES;
            float total[1] = {};
#pragma unroll
            for (int start = 0; start < DV; start += 4 * LANES) {
                int column = start + threadIdx.x % LANES * 4;
                if (DV % (4 * LANES) && column >= DV) break;
                auto x = *(Pack<Element, 4>*)g.at(row, column), y = *(Pack<Element, 4>*)out.at(row, column);
#pragma unroll
                for (int i = 0; i < 4; i++) total[0] += Cores::widen(x.at[i]) * Cores::widen(y.at[i]);
            }
            within_warp(total, 1, LANES, [](float x, float y) { return x + y; });
            if (threadIdx.x % LANES == 0) mean[row] = total[0];
            __syncthreads();
        }
    };

    // Runs `use(tile, at)` for the other side's rows from `start` to `end`, which pass through two slots.
    template <class Slot, class Use>
    INLINE void stream(Slot* slots, int start, int end, Use use) const {
        if (start < end) slots[0].fetch(*this, start);
#pragma unroll 1
        for (int at = start, slot = 0; at < end; at += TILE, slot ^= 1) {
            commit_copies();
            await_copies<0>();
            Cores::publish();
            __syncthreads();
            if (at + TILE < end) slots[slot ^ 1].fetch(*this, at + TILE);
            use(slots[slot], at);
        }
    }

    INLINE int keys_seen(int first) const { return causal ? smaller(keys, first + OWN) : keys; }

    INLINE void forward(u32 block) {
        int first = locate(block, queries, true);
        auto& own = *(Rows<OWN, D>*)scratch;
        fetch_rows<BLOCK, OWN, D>(own, q, first, queries, d);
        float sums[DV / 8][4] = {}, top[2] = {NEVER, NEVER}, mass[2] = {};
        stream((Keys<TILE>*)(&own + 1), 0, keys_seen(first), [&](Keys<TILE>& other, int at) {
            Scores s;
            Cores::template compare<false>(s, own, other.k);
            Cores::await(s);
            finish_scores<false>(s, first, at);
#pragma unroll
            for (int r = 0; r < 2; r++) {
                float best[1] = {top[r]};
#pragma unroll
                for (int n = 0; n < TILE / 4; n++) best[0] = larger(best[0], s[n / 2][2 * r + n % 2]);
                within_warp(best, 1, 4, [](float x, float y) { return larger(x, y); });
                float base = best[0] == NEVER ? 0 : best[0], fade = quick_exp(top[r] - base);
                top[r] = best[0];
                mass[r] *= fade;
#pragma unroll
                for (int n = 0; n < TILE / 4; n++)
                    mass[r] += s[n / 2][2 * r + n % 2] = quick_exp(s[n / 2][2 * r + n % 2] - base);
#pragma unroll
                for (int n = 0; n < DV / 4; n++) sums[n / 2][2 * r + n % 2] *= fade;
            }
            Weights weights(s);
            Cores::mix(sums, weights, other.v);
            Cores::await(sums);
        });
        within_warp(mass, 1, 4, [](float x, float y) { return x + y; });
        store<DV>(out, sums, first, queries, dv, mass[0] == 0 ? 0 : 1 / mass[0],
                  mass[1] == 0 ? 0 : 1 / mass[1]);
#pragma unroll
        for (int r = 0; r < 2; r++)
            if (first + row_of(2 * r) < queries && threadIdx.x % 4 == 0)
                lse.at[first + row_of(2 * r)] = top[r] + logf(mass[r]);
    }

    // Gives the weights of some queries and keys, and the gradients of their scores.
    template <bool owns_keys, class Known, class Seen>
    INLINE void derive(Scores& s, Scores& slopes, Known& known, Seen& seen, int first, int at) const {
        if constexpr (owns_keys) {
            Cores::template compare<true>(s, seen.k, known.q);
            Cores::template compare<true>(slopes, seen.v, known.g);
        } else {
            Cores::template compare<false>(s, known.q, seen.k);
            Cores::template compare<false>(slopes, known.g, seen.v);
        }
        Cores::await(s), Cores::await(slopes);
        finish_scores<owns_keys>(s, first, at);
#pragma unroll
        for (int n = 0; n < TILE / 2; n++) {
            int query = owns_keys ? column_of(n / 4, n) : row_of(n % 4);
            float& score = s[n / 4][n % 4];
            score = (masked || Cores::exact) && score == NEVER ? 0 : quick_exp(score - known.lse[query]);
            if (owns_keys && Cores::exact) score *= known.share[query];
            slopes[n / 4][n % 4] = score * (slopes[n / 4][n % 4] - known.mean[query]);
        }
    }

    INLINE void query_gradient(u32 block) {
        int first = locate(block, queries, true);
        auto& own = *(Queries<OWN, true>*)scratch;
        own.fetch(*this, first);
        float sums[D / 8][4] = {}, mass[2] = {}, shares[2] = {1, 1};
        stream((Keys<TILE>*)(&own + 1), 0, keys_seen(first), [&](Keys<TILE>& other, int at) {
            if (at == 0) own.find_means();
            Scores s, slopes;
            derive<false>(s, slopes, own, other, first, at);
#pragma unroll
            for (int n = 0; n < TILE / 2 * Cores::exact; n++) mass[n / 2 % 2] += s[n / 4][n % 4];
            Weights rounded(slopes);
            Cores::mix(sums, rounded, other.k);
            Cores::await(sums);
        });
        if constexpr (Cores::exact) {
            within_warp(mass, 1, 4, [](float x, float y) { return x + y; });
#pragma unroll
            for (int r = 0; r < 2; r++) {
                int row = first + row_of(2 * r);
                if (mass[r] != 0) shares[r] = 1 / mass[r];
                if (row < queries && threadIdx.x % 4 == 0) share.at[row] = shares[r];
            }
        }
        store<D>(to_q, sums, first, queries, d, scale * shares[0], scale * shares[1]);
        if (in_turn && threadIdx.x < OWN && first + threadIdx.x < queries)
            mean.at[first + threadIdx.x] = own.mean[threadIdx.x];
    }

    INLINE void key_gradients(u32 block) {
        using Others = Queries<TILE, !in_turn>;
        int first = locate(block, keys, false), start = causal ? first : 0;
        auto& own = *(Keys<OWN>*)scratch;
        if (start < queries) own.fetch(*this, first);
        float k_sums[D / 8][4] = {}, v_sums[DV / 8][4] = {};
        stream((Others*)(&own + 1), start, queries, [&](Others& other, int at) {
            if constexpr (!in_turn) other.find_means();
            Scores s, slopes;
            derive<true>(s, slopes, other, own, first, at);
            Weights weights(s), rounded(slopes);
            Cores::mix(v_sums, weights, other.g);
            Cores::mix(k_sums, rounded, other.q);
            Cores::await(v_sums), Cores::await(k_sums);
        });
        store<D>(to_k, k_sums, first, keys, d, scale, scale);
        store<DV>(to_v, v_sums, first, keys, dv, 1, 1);
    }
};
