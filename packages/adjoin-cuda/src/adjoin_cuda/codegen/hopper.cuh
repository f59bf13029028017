// Large half-precision products on sm_90. A block stays on its processor and takes tile after tile, with
// one thread that fetches operands, eight warps that multiply, and six that meanwhile finish the tile before.

struct alignas(64) TensorMap {
    u64 bits[16];
};

// An mbarrier in shared memory.
struct Barrier {
    u32 at;

    INLINE void start(u32 arrivals) const {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(at), "r"(arrivals) : "memory");
    }
    INLINE void arrive() const {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(at) : "memory");
    }
    // At the same barrier of any block in the cluster.
    INLINE void arrive_in(u32 block) const {
        asm volatile(
            "{ .reg .b32 there; mapa.shared::cluster.u32 there, %0, %1;"
            "mbarrier.arrive.shared::cluster.b64 _, [there]; }" ::"r"(at),
            "r"(block)
            : "memory");
    }
    INLINE void arrive_expecting(u32 bytes) const {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(at), "r"(bytes)
                     : "memory");
    }
    // Waits for the end of an even or an odd round. At the start, an odd one counts as just ended.
    INLINE void wait(u32 parity) const {
        asm volatile(
            "{ .reg .pred ended; again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1, 100000;"
            "@!ended bra again; }" ::"r"(at),
            "r"(parity)
            : "memory");
    }
};

template <int SLOTS>
struct Ring {
    u32 slot = 0, parity = 0;

    INLINE void advance() {
        if (++slot == SLOTS) slot = 0, parity ^= 1;
    }
};

// An operand's boxes of 64 rows and 64 inner steps. Lines run along the inner axis, or `across` it.
template <bool across>
struct Boxes {
    // Starts to copy a box, with zeros for what lies outside the matrix, to `blocks` blocks of the cluster.
    template <int blocks>
    static INLINE void fetch(u32 target, const TensorMap& map, u32 row, u32 k, Barrier full) {
        u32 place = across ? row : k, line = across ? k : row;
        if (blocks == 1)
            asm volatile(
                "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                " [%0], [%1, {%2, %3}], [%4];" ::"r"(target),
                "l"(&map), "r"(place), "r"(line), "r"(full.at)
                : "memory");
        else
            asm volatile(
                "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(target),
                "l"(&map), "r"(place), "r"(line), "r"(full.at), "h"(u16((1 << blocks) - 1))
                : "memory");
    }

    static INLINE u64 at(u32 start, u32 k) { return descriptor<across>(start, k); }
};

// Tiles of 128 x COLUMNS. The CLUSTER blocks that lie above one another share the right operand's boxes.
template <int COLUMNS, int SLOTS, int CLUSTER, class Left, class Right, u32 (*pair)(float, float)>
struct Tiles {
    static constexpr u32 MULTIPLYING = 256, FINISHING = 192;  // threads
    static constexpr u32 ROWS = 2 * BOX, PITCH = COLUMNS + 8, SLOT_BYTES = 2 * BOX * (ROWS + COLUMNS);

    // Shared memory holds the slots, then a tile of results, then the barriers.
    u32 slots = __cvta_generic_to_shared(scratch), results = slots + SLOTS * SLOT_BYTES;
    u32 rank = blockIdx.x % CLUSTER, warp = __shfl_sync(~0u, threadIdx.x / 32, 0);

    INLINE Barrier full(u32 slot) const { return {results + 2 * ROWS * PITCH + 8 * slot}; }
    INLINE Barrier empty(u32 slot) const { return full(SLOTS + slot); }
    INLINE Barrier ready() const { return full(2 * SLOTS); }
    INLINE Barrier finished() const { return full(2 * SLOTS + 1); }

    // `place(tile)` gives the first row and column of a cluster's tile, and `multiply(sums, a, b, add)` is
    // wgmma. `finish(thread, threads, row, column, results)` is a thread's part of the epilogue.
    template <class Place, class Multiply, class Finish>
    INLINE void run(const TensorMap (&maps)[2], u32 count, u32 inner, Place place, Multiply multiply,
                    Finish finish) const {
        if (threadIdx.x < SLOTS) {
            full(threadIdx.x).start(1);
            empty(threadIdx.x).start(MULTIPLYING / 32 * CLUSTER);
        }
        if (threadIdx.x == 0) ready().start(MULTIPLYING), finished().start(FINISHING);
        asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
        if (CLUSTER > 1)
            asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
        else
            __syncthreads();

        u32 first = blockIdx.x / CLUSTER, step = gridDim.x / CLUSTER, last = (count - 1 - first) / step;
        auto finish_tile = [&](u32 turn, u32 thread, u32 threads) {
            Pack<u32, 2> corner = place(first + turn * step);
            ready().wait(turn % 2);
            finish(thread, threads, corner.at[0] + rank * ROWS, corner.at[1],
                   (const u16*)__cvta_shared_to_generic(results));
        };
        Ring<SLOTS> ring;
        if (warp < MULTIPLYING / 32) {
            float sums[COLUMNS / 2];
#pragma unroll 1
            for (u32 turn = 0; turn <= last; turn++) {
                accumulate(ring, sums, inner, multiply);
                finished().wait(turn % 2 ^ 1);
                hand_over(sums);
                ready().arrive();
            }
        } else if (warp < (MULTIPLYING + FINISHING) / 32) {
#pragma unroll 1
            for (u32 turn = 0; turn < last; turn++) {
                finish_tile(turn, threadIdx.x - MULTIPLYING, FINISHING);
                finished().arrive();
            }
        } else if (threadIdx.x == MULTIPLYING + FINISHING) {
#pragma unroll 1
            for (u32 turn = 0; turn <= last; turn++) {
                Pack<u32, 2> corner = place(first + turn * step);
                fetch(ring, maps, corner.at[0] + rank * ROWS, corner.at[1], inner);
            }
            // The other blocks must be done with this one's barriers before it goes.
            for (u32 i = 0; CLUSTER > 1 && i < SLOTS; i++, ring.advance())
                empty(ring.slot).wait(ring.parity ^ 1);
        }
        // With nothing left to multiply, twice as many threads take the last tile.
        u32 thread = MULTIPLYING + FINISHING - 1 - threadIdx.x;
        if (thread < 2 * FINISHING) finish_tile(last, thread ^ 31, 2 * FINISHING);
    }

    INLINE void fetch(Ring<SLOTS>& ring, const TensorMap (&maps)[2], u32 row, u32 column, u32 inner) const {
#pragma unroll 1
        for (u32 k = 0; k < inner; k += BOX, ring.advance()) {
            u32 start = slots + ring.slot * SLOT_BYTES;
            Barrier filled = full(ring.slot);
            empty(ring.slot).wait(ring.parity ^ 1);
            filled.arrive_expecting(SLOT_BYTES);
#pragma unroll
            for (u32 i = 0; i < 2; i++)
                Left::template fetch<1>(start + i * BOX_BYTES, maps[0], row + i * BOX, k, filled);
#pragma unroll
            for (u32 i = 0; i < COLUMNS / BOX; i++) {
                u32 target = start + (2 + i) * BOX_BYTES;
                if (i % CLUSTER == rank)
                    Right::template fetch<CLUSTER>(target, maps[1], column + i * BOX, k, filled);
            }
        }
    }

    template <class Multiply>
    INLINE void accumulate(Ring<SLOTS>& ring, float (&sums)[COLUMNS / 2], u32 inner,
                           Multiply multiply) const {
        u32 last = 0;
        auto release = [&] {
            if (threadIdx.x % 32 >= CLUSTER) return;
            CLUSTER > 1 ? empty(last).arrive_in(threadIdx.x % 32) : empty(last).arrive();
        };
#pragma unroll 1
        for (u32 k = 0; k < inner; k += BOX, ring.advance()) {
            u32 start = slots + ring.slot * SLOT_BYTES;
            full(ring.slot).wait(ring.parity);
            open_batch();
#pragma unroll
            for (u32 step = 0; step < BOX; step += 16)
                multiply(sums, Left::at(start + warp / 4 * BOX_BYTES, step),
                         Right::at(start + 2 * BOX_BYTES, step), step ? 1 : k);
            close_batch();
            await_batches<1>();
            if (k) release();
            last = ring.slot;
        }
        await_batches<0>();
        release();
        pin<COLUMNS / 2>(sums);
    }

    // Rounds the sums into the tile of results.
    INLINE void hand_over(float (&sums)[COLUMNS / 2]) const {
        u32 start = results + 2 * ((warp * 16 + threadIdx.x % 16) * PITCH + (threadIdx.x & 16) / 2);
#pragma unroll
        for (int j = 0; j < COLUMNS / 16; j++) {
            u32 pairs[4];
#pragma unroll
            for (int i = 0; i < 4; i++) {
                float low = sums[8 * j + 2 * i], high = sums[8 * j + 2 * i + 1];
                pairs[i] = pair(low, high);
            }
            asm volatile(
                "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(start + 32 * j),
                "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
                : "memory");
        }
    }
};
