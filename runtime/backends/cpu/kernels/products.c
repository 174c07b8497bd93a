// Products with packed weights: prepares the inputs, and shares the panels out among threads.

enum { AHEAD_BYTES = 1024, CACHED_BYTES = 1 << 17 };

// ---- Inputs.

INLINE void round_row(const Weights *w, const float *x, Rounded *to, int format) {
  int each = 8 / bits_of(format);
  for (long block = 0; block < w->inputs / BLOCK; block++, x += BLOCK) {
    floats tops = {}, zeros = {}, sums = {};
    UNROLLED for (int i = 0; i < BLOCK; i += LANES) {
      floats some = *(const floats *)(x + i), swapped;
      UNROLLED for (int lane = 0; lane < LANES; lane++) swapped[lane] = some[lane ^ 1];
      tops = larger(magnitude(some), tops), zeros += some * 0.f;
      // With 8-bit codes, `dot` overflows unless two neighbours add up to 128 at most.
      if (format == CODES_8) tops = larger(magnitude(some + swapped), tops);
    }
    float top = MAX(largest_lane(tops), 1e-30f);
    int8_t values[BLOCK], ordered[BLOCK];
    UNROLLED for (int i = 0; i < BLOCK; i += LANES) {
      floats shifted = *(const floats *)(x + i) * (127 / top) + 0x1.8p23f;  // its low bits are whole
      sums += shifted - 0x1.8p23f;
      UNROLLED for (int lane = 0; lane < LANES; lane++) values[i + lane] = ((ints)shifted)[lane];
    }
    _Pragma("GCC unroll 32") for (int i = 0; i < BLOCK; i++) {
      ordered[i] = values[i / (4 * each) * 4 * each + i % 4 * each + i / 4 % each];
    }
    memcpy(to[block].fours, ordered, BLOCK);
    to[block].scale = top / 127 + sum_of_lanes(zeros);  // NaN, if any input isn't finite
    to[block].sum = sum_of_lanes(sums) * to[block].scale;
    long first = block - block % (w->group / BLOCK);  // a group's first block has its whole sum
    if (first != block) to[first].sum += to[block].sum;
  }
}

// The row is followed by the sum of each group.
INLINE void scale_row(const Weights *w, const float *x, float *to, int format) {
  float factors[BLOCK];
  for (int i = 0; i < BLOCK; i++) factors[i] = INPUT_FACTOR / (1 << code_place(i % (32 / bits_of(format)), format));
  for (long group = 0; group < w->inputs / w->group; group++) {
    floats sums = {};
    for (long i = group * w->group; i < (group + 1) * w->group; i += LANES) {
      sums += *(const floats *)(x + i);
      *(floats *)(to + i) = *(const floats *)(x + i) * *(const floats *)(factors + i % BLOCK);
    }
    to[w->inputs + group] = sum_of_lanes(sums);
  }
}

static void prepare_rows(const void *context, long from, long to) {
  const Product *p = context;
  const Weights *w = p->layer.weights;
  for (long row = from; row < to; row++) {
    const float *x = p->x + (p->sources ? p->sources[row] : row) * w->inputs;
    void *own = p->prepared + row * p->row_bytes;
    if (!is_coded(w->format)) memcpy(own, x, w->inputs * sizeof(float));
#define PREPARE(code) \
  if (w->format == code) p->rounds ? round_row(w, x, own, code) : scale_row(w, x, own, code);
    FOR_EACH_CODE(PREPARE)
  }
}

// ---- The order of tiles.

static void multiply_run(const Product *p, const Run *run, long from, long to) {
  const Weights *w = p->layer.weights;
  TileKernel *const *kernels = TILE_KERNELS[p->rounds][w->format];
  long vectors = panel_vectors(w), size = vectors * sizeof(words), pair = 2 * sizeof(words);
  long most = p->rounds ? ROUNDED_ROWS : ROWS, passes = PIECES(run->rows, most);
  const words *first_panel = panel_at(w, run->expert, 0);
  Tile t = {w, 0, vectors, p->prepared + run->first * p->row_bytes, p->row_bytes, 0, pair};
  floats sums[2 * ROWS];
  for (; run->rows == 1 && from + PANELS <= to; from += PANELS) {
    t.panel = first_panel + from * vectors, t.ahead = (const char *)t.panel + AHEAD_BYTES;
    kernels[0](&t, sums);
    for (int i = 0; i < PANELS; i++) store_sums(p, run->expert, run->first, 1, from + i, sums + 2 * i);
  }
  // Rows that don't fit in the cache go through several panels before they leave it.
  long step = run->rows * p->row_bytes > CACHED_BYTES ? MAX(CACHED_BYTES / size, PANELS) : 1;
  for (long first = from; first < to; first += step) {
    long last = MIN(first + step, to);
    const char *next = (const char *)(first_panel + last * vectors);
    for (long done = 0, rows; done < run->rows; done += rows) {
      long left = run->rows - done;
      for (rows = left > most && left < most + 3 ? PIECES(left, 2) : MIN(left, most); !kernels[rows];) rows--;
      t.inputs = p->prepared + (run->first + done) * p->row_bytes;
      for (long panel = first; panel < last; panel++) {
        // Memory is kept busy all along: each pass over these panels fetches a share of the next.
        t.panel = first_panel + panel * vectors;
        int is_cold = passes == 1 || (first == from && !done);
        t.pace = is_cold ? pair : PIECES(pair * rows, run->rows);
        t.ahead = is_cold ? (const char *)t.panel + AHEAD_BYTES : last < to ? next : (const char *)t.panel;
        next += is_cold ? 0 : size * rows / run->rows;
        kernels[rows](&t, sums);
        store_sums(p, run->expert, run->first + done, rows, panel, sums);
      }
    }
  }
}

// The items are the panels of each run in turn.
static void multiply_range(const void *context, long from, long to) {
  const Product *p = context;
  long count = panel_count(p->layer.weights);
#ifdef __znver1__
  _MM_SET_DENORMALS_ZERO_MODE(_MM_DENORMALS_ZERO_OFF);  // a library built with -ffast-math turns it on
#endif
  for (long run = from / count; run * count < to; run++) {
    multiply_run(p, p->runs + run, MAX(from - run * count, 0), MIN(to - run * count, count));
  }
}

// Takes a product whose last three members are still to be set.
static void multiply_runs(Product p, long rows) {
  const Weights *w = p.layer.weights;
  if (is_tall(&p, rows)) return multiply_tall(&p, rows);
  p.rounds = is_coded(w->format) && *w->rounds;
  // An odd number of cache lines keeps a tile's rows from evicting each other.
  p.row_bytes = (PIECES((w->inputs + w->inputs / w->group) * sizeof(float), 64) | 1) * 64;
  if (p.rounds) p.row_bytes = w->inputs / BLOCK * sizeof(Rounded);
  p.prepared = allocate(rows * p.row_bytes);
  parallel(prepare_rows, &p, rows, 1, (p.rounds ? 24 : 4) * w->inputs);
  double cost = (rows / p.run_count + 2.0) * WIDTH * w->inputs;
  parallel(multiply_range, &p, p.run_count * panel_count(w), PANELS, cost);
  free(p.prepared);
}

static void multiply(Linear layer, const float *x, long rows, float *out, int halves) {
  multiply_runs((Product){layer, x, 0, out, halves, &(Run){0, 0, rows}, 1}, rows);
}
