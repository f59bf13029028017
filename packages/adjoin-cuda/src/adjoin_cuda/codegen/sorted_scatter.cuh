// Scatter from sorted indices: each element of the result finds its own terms.

constexpr int CHUNK = 64;  // so many terms for one row are added up beforehand, in parallel

// A thread has V columns, and adds in the type Sum. `width` counts such packs.
template <class T, class Sum, int V>
struct SortedScatter {
    const Pack<T, V>* source;
    const Item<u32>* items;
    Pack<Sum, V>* chunks;
    int count;
    i64 width;

    // Goes to the batch and the column of thread `i`, and returns its line, of `lines` in each batch.
    INLINE int locate(i64 i, int lines) {
        i64 column = i % width, b = i / width / lines;
        source += b * count * width + column, items += b * count;
        chunks += b * (count / CHUNK) * width + column;
        return i / width % lines;
    }

    // The first item from `low` on that is for `row` or a later one.
    INLINE int first_for(u32 row, int low) const {
        for (int high = count; low < high;) {
            int at = (low + high) / 2;
            if (items[at].key < row) low = at + 1;
            else high = at;
        }
        return low;
    }

    template <class Term>
    static INLINE void add(Pack<Sum, V>& total, int begin, int end, Term term) {
#pragma unroll 4
        for (int i = begin; i < end; i++) {
            auto x = term(i);
#pragma unroll
            for (int v = 0; v < V; v++) total.at[v] += x.at[v];
        }
    }

    INLINE void add_items(Pack<Sum, V>& total, int begin, int end) const {
        add(total, begin, end, [&](int i) { return source[items[i].place * width]; });
    }

    INLINE void add_chunk(i64 i) {
        int chunk = locate(i, count / CHUNK), first = chunk * CHUNK;
        if (items[first].key != items[first + CHUNK - 1].key) return;
        Pack<Sum, V> total = {};
        add_items(total, first, first + CHUNK);
        chunks[chunk * width] = total;
    }

    template <bool accumulate>
    INLINE void finish(i64 i, int rows, const void* target, void* result) {
        u32 row = locate(i, rows);
        Pack<T, V> x = ((const Pack<T, V>*)target)[i];
        int begin = first_for(row, 0), end = first_for(row + 1, begin);
        if (accumulate && begin < end) {
            int first = (begin + CHUNK - 1) / CHUNK, last = larger(end / CHUNK, first);
            Pack<Sum, V> total;
#pragma unroll
            for (int v = 0; v < V; v++) total.at[v] = x.at[v];
            add_items(total, begin, smaller(first * CHUNK, end));
            add(total, first, last, [&](int chunk) { return chunks[chunk * width]; });
            add_items(total, last * CHUNK, end);
#pragma unroll
            for (int v = 0; v < V; v++) x.at[v] = total.at[v];
        } else if (begin < end) {
            x = source[items[end - 1].place * width];
        }
        ((Pack<T, V>*)result)[i] = x;
    }
};
