// Products of many rows with floating weights, whose bound is arithmetic and not memory.
//
// A tile's inputs are interleaved, so that one register addresses them all. A block of rows stays in
// the cache while the panels pass by. The sums are those of `float_tile`, to the bit.

enum { TALL_ROWS = 6, TALL_PANELS = LANES == 16 ? 2 : 1, LINE = 16 };
enum { LEAST_TALL = 30, BLOCK_ROWS = 96 };

typedef struct {
  const words *panels[TALL_PANELS];
  const float *inputs;  // [inputs / LINE, TALL_ROWS, LINE]
  long lines;
  const char *ahead;  // what to fetch meanwhile, and how many bytes of it for each line
  long pace;
} TallTile;

#define EACH_VECTOR UNROLLED for (int v = 0; v < 2 * TALL_PANELS; v++)
#define EACH_TALL_SUM UNROLLED for (int r = 0; r < TALL_ROWS; r++) EACH_VECTOR

INLINE void tall_tile(TallTile t, floats totals[TALL_PANELS][2 * TALL_ROWS], int format) {
  int each = 32 / bits_of(format);
  floats sums[TALL_ROWS][2 * TALL_PANELS], weights[2 * TALL_PANELS];
  EACH_TALL_SUM sums[r][v] = (floats){};
  for (long at = 0; t.lines; t.lines--, t.inputs += (TALL_ROWS - 1) * LINE) {
    for (const char *end = t.ahead + t.pace; t.ahead < end; t.ahead += 64) __builtin_prefetch(t.ahead, 0, 2);
    _Pragma("GCC unroll 1") for (int four = 0; four < LINE / 4; four++, t.inputs += 4, at += 8 / each) {
      UNROLLED for (int i = 0; i < 4; i++) {
        EACH_VECTOR weights[v] = weights_at(t.panels[v / 2] + at + i / each * 2, v % 2, i % each, format);
        EACH_TALL_SUM {
          sums[r][v] += t.inputs[r * LINE + i] * weights[v];
#ifdef X86
          __asm__ volatile("" : "+v"(sums[r][v]));  // or GCC moves the sums between registers
#endif
        }
        __asm__ volatile("" ::: "memory");
      }
    }
  }
  EACH_TALL_SUM totals[v / 2][2 * r + v % 2] = sums[r][v];
}

static __attribute__((noinline)) void tall_kernel(const TallTile *t, floats sums[][2 * TALL_ROWS], int format) {
  if (format == FLOAT32) tall_tile(*t, sums, FLOAT32);
  else if (format == BFLOAT16) tall_tile(*t, sums, BFLOAT16);
  else tall_tile(*t, sums, FLOAT16);
}

typedef struct {
  const Product *product;
  long rows, tiles, blocks, panel_groups;
  float *interleaved;
} Tall;

// The last tile is filled up with copies of the last row.
static void interleave_tiles(const void *context, long from, long to) {
  const Tall *job = context;
  long inputs = job->product->layer.weights->inputs;
  for (long row = from * TALL_ROWS; row < to * TALL_ROWS; row++) {
    const float *x = job->product->x + MIN(row, job->rows - 1) * inputs;
    float *own = job->interleaved + row / TALL_ROWS * TALL_ROWS * inputs + row % TALL_ROWS * LINE;
    for (long i = 0; i < inputs; i += LINE) memcpy(own + i * TALL_ROWS, x + i, LINE * sizeof(float));
  }
}

// The items are each block's groups of panels in turn.
static void multiply_blocks(const void *context, long from, long to) {
  const Tall *job = context;
  const Product *p = job->product;
  const Weights *w = p->layer.weights;
  long expert = p->runs->expert, panels = panel_count(w), lines = w->inputs / LINE;
  long group_bytes = TALL_PANELS * panel_vectors(w) * sizeof(words);
  floats sums[TALL_PANELS][2 * TALL_ROWS];
  for (long item = from; item < to; item++) {
    long block = item / job->panel_groups, panel = item % job->panel_groups * TALL_PANELS;
    long first = block * job->tiles / job->blocks, last = (block + 1) * job->tiles / job->blocks;
    TallTile t = {.lines = lines, .pace = PIECES(group_bytes / 64, lines * (last - first)) * 64};
    for (int i = 0; i < TALL_PANELS; i++) t.panels[i] = panel_at(w, expert, MIN(panel + i, panels - 1));
    t.ahead = (const char *)panel_at(w, expert, panel + TALL_PANELS < panels ? panel + TALL_PANELS : 0);
    for (long row = first * TALL_ROWS; row < last * TALL_ROWS; row += TALL_ROWS, t.ahead += t.pace * lines) {
      t.inputs = job->interleaved + row * w->inputs;
      tall_kernel(&t, sums, w->format);
      for (int i = 0; i < MIN(TALL_PANELS, panels - panel); i++) {
        store_sums(p, expert, row, MIN(TALL_ROWS, job->rows - row), panel + i, sums[i]);
      }
    }
  }
}

static int is_tall(const Product *p, long rows) {
  const Weights *w = p->layer.weights;
  return rows >= LEAST_TALL && !is_coded(w->format) && w->inputs % LINE == 0 && p->run_count == 1 && !p->sources;
}

static void multiply_tall(const Product *p, long rows) {
  const Weights *w = p->layer.weights;
  Tall job = {p, rows, PIECES(rows, TALL_ROWS), PIECES(rows, BLOCK_ROWS), PIECES(panel_count(w), TALL_PANELS)};
  job.interleaved = allocate(job.tiles * TALL_ROWS * w->inputs * sizeof(float));
  parallel(interleave_tiles, &job, job.tiles, 1, 4 * TALL_ROWS * w->inputs);
  double cost = (double)rows / job.blocks * TALL_PANELS * WIDTH * w->inputs;
  parallel(multiply_blocks, &job, job.blocks * job.panel_groups, 1, cost);
  free(job.interleaved);
}
