// Scatter without atomics. Each row of the target belongs to one warp (for each stretch of columns), which
// reads all the indices, queues those that are its own, and applies them in order.

constexpr int SCAN = 8;     // indices that a lane loads at once
constexpr int GROUP = 8;    // rows whose loads are in flight together
constexpr int QUEUE = 512;  // at least 32 * SCAN

template <class T, int V, bool accumulate>
INLINE void apply_rows(Pack<T, V>* target, const i64* index, const Pack<T, V>* source, i64 width,
                       const i64* queue, int queued) {
    for (int start = 0; start < queued; start += GROUP) {
        i64 rows[GROUP];
        Pack<T, V> values[GROUP], old[GROUP];
#pragma unroll
        for (int j = 0; j < GROUP; j++) {
            i64 i = queue[smaller(start + j, queued - 1)];
            rows[j] = index[i];
            values[j] = source[i * width];
            if (accumulate) old[j] = target[rows[j] * width];
        }
#pragma unroll
        for (int j = 0; j < GROUP; j++) {
            if constexpr (accumulate) {
#pragma unroll
                for (int earlier = 0; earlier < j; earlier++)
                    if (rows[earlier] == rows[j]) old[j] = values[earlier];
#pragma unroll
                for (int v = 0; v < V; v++) values[j].at[v] += old[j].at[v];
            }
            if (start + j < queued) target[rows[j] * width] = values[j];
        }
    }
}

// For narrow rows: each lane takes an entry of the queue. Of those with one row, the last writes.
template <class T, bool accumulate>
INLINE void apply_by_lanes(T* target, const i64* index, const T* source, i64 rows, i64 width,
                           const i64* queue, int queued) {
    int lane = threadIdx.x % 32;
    for (int start = 0; start < queued; start += 32) {
        i64 i = queue[smaller(start + lane, queued - 1)], row = index[i];
        u32 peers = ~0u >> larger(start + 32 - queued, 0);
        for (i64 bit = 1; bit < rows; bit *= 2)  // `__match_any_sync` is slow on distinct values
            peers &= __ballot_sync(~0u, row & bit) ^ (row & bit ? 0 : ~0u);
        for (int column = 0; column < width; column++) {
            T value = source[i * width + column];
            if constexpr (accumulate) {
                T term = value;
                value = target[row * width + column];
                for (u32 rest = peers; __any_sync(~0u, rest); rest &= rest - 1) {
                    T next = __shfl_sync(~0u, term, __ffs(rest) - 1);
                    if (rest) value += next;
                }
                __syncwarp();
            }
            if (peers >> lane == 1) target[row * width + column] = value;
        }
        __syncwarp();
    }
}

// `width` counts packs of V elements.
template <class T, int V, bool accumulate, bool narrow>
INLINE void scatter(void* target, const i64* index, const void* source, i64 warp, i64 batch, i64 rows,
                    i64 count, i64 width, u32 owners) {
    u32 lane = threadIdx.x % 32;
    i64 stretches = (width + 31) / 32, column = warp % stretches * 32 + lane;
    u32 owner = warp / stretches % owners;
    i64 b = warp / stretches / owners;
    if (b >= batch) return;
    index += b * count;
    i64* queue = (i64*)scratch + threadIdx.x / 32 * QUEUE;
    int queued = 0;
    for (i64 start = 0; start < count; start += 32 * SCAN) {
        i64 found[SCAN];
#pragma unroll
        for (int j = 0; j < SCAN; j++)
            found[j] = start + 32 * j + lane < count ? index[start + 32 * j + lane] : -1;
#pragma unroll
        for (int j = 0; j < SCAN; j++) {
            // Multiplying by the golden ratio spreads evenly spaced rows over all owners.
            bool mine = found[j] >= 0 && __umulhi(u32(found[j]) * 0x9e3779b9u, owners) == owner;
            u32 votes = __ballot_sync(~0u, mine);
            if (mine) queue[queued + __popc(votes & ((1u << lane) - 1))] = start + 32 * j + lane;
            queued += __popc(votes);
        }
        if (queued > QUEUE - 32 * SCAN || start + 32 * SCAN >= count) {
            __syncwarp();
            if constexpr (narrow)
                apply_by_lanes<T, accumulate>((T*)target + b * rows * width, index,
                                              (const T*)source + b * count * width, rows, width, queue,
                                              queued);
            else if (column < width)
                apply_rows<T, V, accumulate>((Pack<T, V>*)target + b * rows * width + column, index,
                                             (const Pack<T, V>*)source + b * count * width + column, width,
                                             queue, queued);
            queued = 0;
            __syncwarp();
        }
    }
}
