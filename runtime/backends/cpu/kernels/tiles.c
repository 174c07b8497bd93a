// The innermost loops of a product: a few rows times a few panels, in floats or in integers.
//
// A row's sums are made in the same order whatever the tile's shape. So batching can't change a bit.

// Inputs are rounded to int8 in blocks, each with a scale of its own.
enum { BLOCK = 32 };

typedef struct {
  int32_t fours[BLOCK / 4];  // in the order that `code_bytes` gives their weights
  float scale, sum;          // the sum is of the rounded values
} Rounded;

// One row has too few sums in one panel to keep the processor busy.
enum { PANELS = 2, ROUNDED_ROWS = LANES == 16 ? 8 : 4 };

typedef struct {
  const Weights *weights;
  const words *panel;
  long panel_vectors;
  const char *inputs;  // for codes, as `prepare_rows` leaves them
  long row_bytes;
  const char *ahead;  // what to fetch meanwhile, and how many bytes of it for each pair of words
  long pace;
} Tile;

// `sums` gets two vectors for each row, or for each panel of a lone row.
typedef void TileKernel(const Tile *t, floats *sums);

#define EACH_SUM UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int v = 0; v < 2 * panels; v++)
#define AT (r * 2 * panels + v)

INLINE const char *fetch_ahead(const char *ahead, const Tile *t, int panels) {
  UNROLLED for (int i = 0; i < panels; i++) {
    UNROLLED for (long line = 0; line < 2 * sizeof(words); line += 64) {
      __builtin_prefetch(ahead + i * t->panel_vectors * sizeof(words) + line);
    }
  }
  return ahead + t->pace;
}

// For codes, a group adds scale * sum(code * input) + bias * sum(input).
INLINE void float_tile(const Tile *tile, floats *restrict totals, int rows, int panels, int format) {
  const Tile t = *tile;
  const Weights w = *t.weights;
  const words *at = t.panel;
  const char *ahead = t.ahead;
  const float *a = (const float *)t.inputs, *input_sums = a + w.inputs;
  long lda = t.row_bytes / sizeof(float), skip = scale_vectors(&w);
  int each = 32 / bits_of(format);
  EACH_SUM totals[AT] = (floats){};
  for (long done = 0; done < w.inputs; done += w.group, input_sums++) {
    const words *scales = at;
    floats sums[2 * ROWS];
    EACH_SUM sums[AT] = (floats){};
    for (long i = 0; i < skip; i += 2, at += 2) ahead = fetch_ahead(ahead, &t, panels);
    for (const float *end = a + w.group; a < end; a += each, at += 2) {
      ahead = fetch_ahead(ahead, &t, panels);
      UNROLLED for (int nth = 0; nth < each; nth++) {
        EACH_SUM sums[AT] += a[r * lda + nth] * weights_at(at + v / 2 * t.panel_vectors, v % 2, nth, format);
        __asm__ volatile("" ::: "memory");  // a word is cheaper to load again than to hold
      }
    }
    if (!is_coded(format)) {
      EACH_SUM totals[AT] = sums[AT];
      continue;
    }
    UNROLLED for (int v = 0; v < 2 * panels; v++) {
      floats scale = scales_at(scales + v / 2 * t.panel_vectors, v % 2, w.scale_format) * SUM_FACTOR;
      floats bias = scales_at(scales + v / 2 * t.panel_vectors, 2 + v % 2, w.scale_format);
      UNROLLED for (int r = 0; r < rows; r++) {
        totals[AT] += scale * sums[AT];
        totals[AT] += bias * input_sums[r * lda];
      }
    }
  }
}

INLINE void rounded_tile(const Tile *tile, floats *restrict totals, int rows, int panels, int format) {
  const Tile t = *tile;
  const Weights w = *t.weights;
  const words *at = t.panel;
  const char *ahead = t.ahead;
  const Rounded *a = (const Rounded *)t.inputs;
  long lda = t.row_bytes / sizeof(Rounded), skip = scale_vectors(&w);
  int each = 8 / bits_of(format), small = format == CODES_4 || format == CODES_2;
  EACH_SUM totals[AT] = (floats){};
  for (long done = 0; done < w.inputs; done += w.group) {
    floats scales[2 * PANELS];
    UNROLLED for (int v = 0; v < 2 * panels; v++) {
      scales[v] = scales_at(at + v / 2 * t.panel_vectors, v % 2, w.scale_format);
      floats bias = scales_at(at + v / 2 * t.panel_vectors, 2 + v % 2, w.scale_format);
      UNROLLED for (int r = 0; r < rows; r++) totals[AT] += bias * a[r * lda].sum;
    }
    for (long i = 0; i < skip; i += 2, at += 2) ahead = fetch_ahead(ahead, &t, panels);
    for (const Rounded *end = a + w.group / BLOCK; a < end; a++) {
      ints sums[2 * ROWS];
      EACH_SUM sums[AT] = (ints){};
      UNROLLED for (int four = 0; four < BLOCK / 4; four += each, at += 2) {
        ahead = fetch_ahead(ahead, &t, panels);
        UNROLLED for (int nth = 0; nth < each; nth++) {
          EACH_SUM {
            words codes = code_bytes(at[v / 2 * t.panel_vectors + v % 2], nth, format);
            sums[AT] = dot(sums[AT], codes, a[r * lda].fours[four + nth], small);
          }
        }
      }
      EACH_SUM totals[AT] += to_floats(dot_result(sums[AT], small)) * (scales[v] * a[r * lda].scale);
    }
  }
}

// ---- Each kernel is compiled for each format and shape. Shape 0 is a lone row with all PANELS.

#if LANES == 16
#define FLOAT_SHAPES(DO, format) DO(format, 0) DO(format, 1) DO(format, 2) DO(format, 3) DO(format, 4) DO(format, 6) DO(format, 8)
#define ROUNDED_SHAPES FLOAT_SHAPES
#else
#define ROUNDED_SHAPES(DO, format) DO(format, 0) DO(format, 1) DO(format, 2) DO(format, 3) DO(format, 4)
#define FLOAT_SHAPES(DO, format) ROUNDED_SHAPES(DO, format) DO(format, 6)
#endif

#define KERNEL(kind, format, shape)                                     \
  static void kind##_##format##_##shape(const Tile *t, floats *sums) {  \
    kind(t, sums, shape ? shape : 1, shape ? 1 : PANELS, format);       \
  }
#define FLOAT_KERNEL(format, shape) KERNEL(float_tile, format, shape)
#define ROUNDED_KERNEL(format, shape) KERNEL(rounded_tile, format, shape)
#define FLOAT_ENTRY(format, shape) [0][format][shape] = float_tile_##format##_##shape,
#define ROUNDED_ENTRY(format, shape) [1][format][shape] = rounded_tile_##format##_##shape,
#define FLOAT_KERNELS(format) FLOAT_SHAPES(FLOAT_KERNEL, format)
#define ROUNDED_KERNELS(format) ROUNDED_SHAPES(ROUNDED_KERNEL, format)
#define FLOAT_ENTRIES(format) FLOAT_SHAPES(FLOAT_ENTRY, format)
#define ROUNDED_ENTRIES(format) ROUNDED_SHAPES(ROUNDED_ENTRY, format)

FOR_EACH_FORMAT(FLOAT_KERNELS)
FOR_EACH_CODE(ROUNDED_KERNELS)

// By whether inputs are rounded, the format, and the shape. Not every count of rows has one.
static TileKernel *const TILE_KERNELS[2][FORMATS][ROWS + 1] = {
    FOR_EACH_FORMAT(FLOAT_ENTRIES) FOR_EACH_CODE(ROUNDED_ENTRIES)};
