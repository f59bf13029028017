// A merge sort of rows: blocks sort tiles in shared memory, and each later launch merges pairs of runs.

constexpr int EACH = 9;  // items in a thread; an odd number spreads the threads over the banks

// Keys whose order as unsigned integers is that of `sort`: the zeros are equal, and NaN is the largest.
template <class Key, class T>
INLINE Key ordered(T x) {
    constexpr Key SIGN = Key(1) << (8 * sizeof(Key) - 1);
    if constexpr (T(0.5) != 0) {
        Key bits = x == 0 ? 0 : bitcast<Key>(x);
        return x != x ? ~Key(0) : bits & SIGN ? ~bits : bits | SIGN;
    } else {
        return T(-1) < 0 ? Key(x) ^ SIGN : Key(x);
    }
}

// Its place breaks ties, so no two items of a row are equal.
template <class Key>
struct alignas(2 * sizeof(Key)) Item {
    u32 place;
    Key key;

    static INLINE Item last() { return {~0u, ~Key(0)}; }
    INLINE bool operator<(Item x) const { return key != x.key ? key < x.key : place < x.place; }
    INLINE void put(Item* target) const { *target = *this; }
    INLINE void put(i64* target) const { *target = place; }
};

// The items from `skip` on of two merged runs. The first ends at `middle`, and the second at `end`.
template <class I>
INLINE void merge(I (&items)[EACH], const I* runs, int middle, int end, int skip) {
    if (skip >= end) return;
    int i = larger(skip - (end - middle), 0);
    for (int high = smaller(skip, middle); i < high;) {
        int at = (i + high) / 2;
        if (runs[at] < runs[middle + skip - 1 - at]) i = at + 1;
        else high = at;
    }
    int j = middle + skip - i;
    I x = i < middle ? runs[i] : I::last(), y = j < end ? runs[j] : I::last();
#pragma unroll
    for (int n = 0; n < EACH; n++) {
        bool first = x < y;
        items[n] = first ? x : y;
        i += first, j += !first;
        int at = first ? i : j;
        I next = at < (first ? middle : end) ? runs[at] : I::last();
        x = first ? next : x, y = first ? y : next;
    }
}

template <class I>
INLINE void share(I (&items)[EACH]) {
    __syncthreads();
#pragma unroll
    for (int n = 0; n < EACH; n++) ((I*)scratch)[threadIdx.x * EACH + n] = items[n];
    __syncthreads();
}

// `lanes` threads sort a tile. A block has several short rows, or one tile of a long one.
// The results are items or places, and only the first `kept` of each row.
template <class Key, u32 THREADS, class Result, class KeyAt>
INLINE void sort_tiles(Result* results, u32 block, i64 rows, int length, int kept, u32 lanes, KeyAt key_at) {
    using I = Item<Key>;
    int tile = lanes * EACH, tiles = (length + tile - 1) / tile, first = block % tiles * tile;
    int together = THREADS / lanes, lane = threadIdx.x % lanes, own = lane * EACH;
    i64 top = i64(block / tiles) * together, row = top + threadIdx.x / lanes;
    int size = row < rows ? smaller(length - first, tile) : 0;
    I items[EACH];
#pragma unroll
    for (int n = 0; n < EACH; n++) {
        u32 place = first + own + n;
        items[n] = own + n < size ? I{place, key_at(row * length + place)} : I::last();
    }
#pragma unroll
    for (int round = 0; round < EACH; round++) {
#pragma unroll
        for (int n = round % 2; n + 1 < EACH; n += 2) {
            I x = items[n], y = items[n + 1];
            items[n] = y < x ? y : x, items[n + 1] = y < x ? x : y;
        }
    }
    share(items);
    for (int width = 1; width < lanes; width *= 2) {
        int start = (lane & -2 * width) * EACH, end = smaller(size - start, 2 * width * EACH);
        merge(items, (I*)scratch + (threadIdx.x - lane) * EACH + start, smaller(end, width * EACH), end,
              own - start);
        share(items);
    }
    u32 wanted = smaller(kept - first, tile), count = smaller<i64>(together, rows - top) * wanted;
    for (u32 i = threadIdx.x; i < count; i += THREADS)
        ((I*)scratch)[i / wanted * tile + i % wanted].put(results + top * kept + first + i);
}

// As the search in `merge`, but by a whole warp: in global memory each step is a long wait.
template <class I>
INLINE int taken_from_first(const I* runs, int middle, int end, int skip) {
    int low = larger(skip - (end - middle), 0), high = smaller(skip, middle);
    while (low < high) {
        int step = (high - low + 31) / 32, at = low + threadIdx.x % 32 * step;
        int passed = __popc(__ballot_sync(~0u, at < high && runs[at] < runs[middle + (skip - 1 - at)]));
        high = smaller(high, low + passed * step);
        if (passed) low += (passed - 1) * step + 1;
    }
    return low;
}

// Makes one tile of the merger of two runs, each of `run` items.
template <class Key, u32 THREADS, class Result>
INLINE void merge_runs(Result* results, const Item<Key>* runs, u32 block, int length, int kept, int run) {
    using I = Item<Key>;
    constexpr int TILE = THREADS * EACH;
    int tiles = (kept + TILE - 1) / TILE, first = block % tiles * TILE, size = smaller(kept - first, TILE);
    int skip = first % (2 * run), end = smaller(length - (first - skip), 2 * run), middle = smaller(end, run);
    i64 row = block / tiles;
    runs += row * length + (first - skip);
    I* shared = (I*)scratch;
    int* cuts = (int*)(shared + TILE);
    if (u32 warp = threadIdx.x / 32; warp < 2) {
        int cut = taken_from_first(runs, middle, end, skip + warp * size);
        if (threadIdx.x % 32 == 0) cuts[warp] = cut;
    }
    __syncthreads();
    int from = cuts[0], count = cuts[1] - from;
#pragma unroll
    for (int n = 0; n < EACH; n++)
        if (int i = n * THREADS + threadIdx.x; i < size)
            shared[i] = runs[i < count ? from + i : middle + (skip - from) + (i - count)];
    __syncthreads();
    I items[EACH];
    merge(items, shared, count, size, threadIdx.x * EACH);
    share(items);
    for (int i = threadIdx.x; i < size; i += THREADS) shared[i].put(results + row * kept + first + i);
}
