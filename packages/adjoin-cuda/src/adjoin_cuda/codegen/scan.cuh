// Running totals along rows, in a fixed order. A warp takes one part of a row.

constexpr int STEPS = 16;  // the loads that a lane has in flight

// Each op joins the total of a stretch with that of the next.
struct running_sums {
    template <class T>
    static INLINE Pack<T, 1> join(Pack<T, 1> x, Pack<T, 1> y) { return {{x.at[0] + y.at[0]}}; }
};
struct running_products {
    template <class T>
    static INLINE Pack<T, 1> join(Pack<T, 1> x, Pack<T, 1> y) { return {{x.at[0] * y.at[0]}}; }
};
struct linear_recurrence {  // of a term and a factor
    template <class T>
    static INLINE Pack<T, 2> join(Pack<T, 2> x, Pack<T, 2> y) {
        return {{x.at[0] * y.at[1] + y.at[0], x.at[1] * y.at[1]}};
    }
};

template <class To, class From, int N>
INLINE Pack<To, N> converted(Pack<From, N> x) {
    Pack<To, N> y;
#pragma unroll
    for (int i = 0; i < N; i++) y.at[i] = x.at[i];
    return y;
}

// Gives `use` each place in the part with the total up to there, which starts from `carry` if it `follows`.
// No total starts from a neutral value: in a recurrence, that could meet an infinite factor.
template <class Op, class T, class Wide, int N, class Load, class Use>
INLINE void scan(int size, Pack<Wide, N> carry, bool follows, Load load, Use use) {
    int lane = threadIdx.x % 32;
    auto from = [](Pack<T, N> x, int source) {
#pragma unroll
        for (int i = 0; i < N; i++) x.at[i] = __shfl_sync(~0u, x.at[i], source);
        return x;
    };
    for (int start = 0; start < size; start += 32 * STEPS, follows = true) {
        Pack<T, N> terms[STEPS], so_far, before = converted<T>(carry);
#pragma unroll
        for (int j = 0; j < STEPS; j++)
            terms[j] = start + 32 * j + lane < size ? load(start + 32 * j + lane) : Pack<T, N>{};
#pragma unroll
        for (int j = 0; j < STEPS; j++) {
            if (start + 32 * j >= size) return;
            Pack<T, N> x = terms[j];
#pragma unroll
            for (int gap = 1; gap < 32; gap *= 2) {
                auto earlier = from(x, lane - gap);
                if (lane >= gap) x = Op::join(earlier, x);
            }
            if (j) x = Op::join(so_far, x);
            so_far = from(x, 31);
            if (start + 32 * j + lane < size) use(start + 32 * j + lane, follows ? Op::join(before, x) : x);
        }
        carry = follows ? Op::join(carry, converted<Wide>(so_far)) : converted<Wide>(so_far);
    }
}
