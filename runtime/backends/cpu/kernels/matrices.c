// Products of ordinary float32 matrices.

enum { ROW_MAJOR = 101, PLAIN = 111, TRANSPOSED = 112 };
enum { HEAD = 256, DEPTH = 64 };  // the widest attention head, and the keys kept in cache at once

typedef void sgemm(int, int, int, int, int, int, float, const float *, int, const float *, int,
                   float, float *, int);
static sgemm *blas;

// What becomes of C's old content. Going on from it gives the same sums however B is cut into strips,
// and adding to it at the end loses less over many rows.
enum { REPLACE, GO_ON, ADD };

// A @ B for two vectors of columns. Each sum runs in the order of B's rows.
typedef struct {
  const float *a, *b;
  float *c;
  long lda, ldb, ldc, depth;
  int mode;
} Strip;

INLINE void strip_rows(const Strip *s, long row, int rows) {
  floats sums[ROWS][2];
  const float *a = s->a + row * s->lda, *b = s->b;
  UNROLLED for (int r = 0; r < rows; r++) {
    const floats *c = (const floats *)(s->c + (row + r) * s->ldc);
    sums[r][0] = sums[r][1] = (floats){};
    if (s->mode == GO_ON) sums[r][0] = c[0], sums[r][1] = c[1];
  }
  for (long i = 0; i < s->depth; i++, b += s->ldb) {
    UNROLLED for (int r = 0; r < rows; r++) {
      sums[r][0] += a[r * s->lda + i] * ((const floats *)b)[0];
      sums[r][1] += a[r * s->lda + i] * ((const floats *)b)[1];
    }
  }
  UNROLLED for (int r = 0; r < rows; r++) {
    floats *c = (floats *)(s->c + (row + r) * s->ldc);
    if (s->mode == ADD) sums[r][0] += c[0], sums[r][1] += c[1];
    c[0] = sums[r][0], c[1] = sums[r][1];
  }
}

static void multiply_strip(Strip s, long count) {
  for (long row = 0; row < count; row += ROWS) {
#define STRIP(rows) case rows: strip_rows(&s, row, MIN(rows, ROWS)); break;
    switch (MIN(ROWS, count - row)) { STRIP(1) STRIP(2) STRIP(3) STRIP(4) STRIP(5) STRIP(6) STRIP(7) STRIP(8) }
  }
}

INLINE void prefetch(const void *from, long size) {
  for (long line = 0; line < size; line += 64) __builtin_prefetch((const char *)from + line);
}

// A few rows times a transposed B, which BLAS would repack on each call.
static void streamed_columns(const void *context, long from, long to) {
  const Call *p = context;
  for (long column = from; column < to; column++) {
    const float *b = p->b + column * p->ldb;
    for (long row = 0; row < p->m; row++) {
      const float *a = p->a + row * p->lda;
      floats sums = {};
      for (long i = 0; i < p->k; i += LANES) {
        __builtin_prefetch(b + i + 512);
        sums += *(const floats *)(a + i) * *(const floats *)(b + i);
      }
      p->c[row * p->ldc + column] = sum_of_lanes(sums);
    }
  }
}

// Weights times values: B is narrow, and is read where it lies.
static void narrow_columns(const void *context, long from, long to) {
  const Call *p = context;
  for (long i = 0; i < p->k; i += DEPTH) {
    const float *b = p->b + i * p->ldb;
    long depth = MIN(DEPTH, p->k - i);
    for (long at = 0; at < depth; at++) prefetch(b + (DEPTH + at) * p->ldb + from, (to - from) * sizeof(float));
    for (long column = from; column < to; column += WIDTH) {
      multiply_strip((Strip){p->a + i, b + column, p->c + column, p->lda, p->ldb, p->ldc, depth, i ? ADD : REPLACE}, p->m);
    }
  }
}

// Queries times keys: B is shallow, and is transposed a few columns at a time.
static void shallow_columns(const void *context, long from, long to) {
  const Call *p = context;
  _Alignas(64) float turned[HEAD * WIDTH];
  for (long column = from; column < to; column += WIDTH) {
    const float *rows[WIDTH];
    for (int at = 0; at < WIDTH; at++) {
      rows[at] = p->b + (column + at) * p->ldb;
      prefetch(rows[at] + DEPTH * p->ldb, p->k * sizeof(float));
    }
    for (int at = 0; at < WIDTH; at += 8) transpose(rows + at, 0, p->k, turned + at, WIDTH);
    multiply_strip((Strip){p->a, turned, p->c + column, p->lda, WIDTH, p->ldc, p->k}, p->m);
  }
}

static void blas_columns(const void *context, long from, long to) {
  const Call *p = context;
  const float *b = p->b + from * (p->b_form == PLAIN ? 1 : p->ldb);
  blas(p->order, p->a_form, p->b_form, p->m, to - from, p->k, p->alpha, p->a, p->lda, b, p->ldb,
       p->beta, p->c + from, p->ldc);
}

// `bare` says that it is just C = A @ B, with A's rows as they lie.
static void multiply_matrices(const Call *p, int bare) {
  int linear = bare && p->b_form == TRANSPOSED;
  long share = PIECES(PIECES(p->n, pool.threads), WIDTH) * WIDTH;
  double cost = (p->m + 4.0) * p->k / 4;
  if (p->order != ROW_MAJOR) {
    blas_columns(p, 0, p->n);
  } else if (linear && p->m <= 4 && p->k % LANES == 0) {
    parallel(streamed_columns, p, p->n, WIDTH, cost);
  } else if (bare && p->k && (linear ? p->k : p->n) <= HEAD && p->n % WIDTH == 0) {
    parallel(linear ? shallow_columns : narrow_columns, p, p->n, linear ? DEPTH : share, cost);
  } else {
    parallel(blas_columns, p, p->n, share, cost);
  }
}
