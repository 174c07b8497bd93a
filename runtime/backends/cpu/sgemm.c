// The cblas_sgemm that MLX's Linux build calls, in place of the reference BLAS that it bundles.
//
// A product takes one of four routes:
//   - B was packed by stepfuse_pack: the panel kernel, for any number of rows;
//   - a few rows times a transposed B: a streaming kernel, since BLAS would repack B on each call;
//   - attention's two shapes: a tile kernel, since BLAS would spend half its time repacking;
//   - anything else: OpenBLAS, a slice for each thread.
//
// A header with no weights asks for a job instead: a function of A's rows (their softmax, or a gated
// activation of their halves), zeros that take no memory until they are written, products with
// experts, or one of the mixers in mixers.c.

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#if defined(__AVX512F__)
enum { LANES = 16, ROWS = 8 };
#elif defined(__AVX__)
enum { LANES = 8, ROWS = 6 };
#else
enum { LANES = 4, ROWS = 6 };
#endif
enum { HEAD = 256, DEPTH = 64 };  // the widest attention head, and the keys kept in cache at once
enum { ROW_MAJOR = 101, PLAIN = 111, TRANSPOSED = 112 };

typedef float floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t ints __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t words __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef void sgemm(int, int, int, int, int, int, float, const float *, int, const float *, int,
                   float, float *, int);

#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))

typedef struct Product {
  int order, a_form, b_form, m, n, k;
  float alpha, beta;
  const float *a, *b;
  float *c;
  long lda, ldb, ldc;
  void (*columns)(const struct Product *, int from, int to);
  int stride;  // columns that a thread takes at a time
  int halves;
  const void *context;
} Product;

static sgemm *blas;
static uint64_t signature[2];

// ---- Threads. They claim columns as they go, so a thread that loses its core holds up little.

static struct {
  int helpers;
  pthread_mutex_t owner, bed;
  pthread_cond_t alarm;
  const Product *product;
  atomic_int unclaimed, unfinished, asleep;
} pool = {0, PTHREAD_MUTEX_INITIALIZER, PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER};

static void claim_columns(void) {
  int left = pool.unclaimed;
  while (left > 0) {
    if (!atomic_compare_exchange_weak(&pool.unclaimed, &left, left - 1)) continue;
    const Product *p = pool.product;
    int from = ((p->n + p->stride - 1) / p->stride - left) * p->stride;
    p->columns(p, from, MIN(from + p->stride, p->n));
    pool.unfinished--;
    left = pool.unclaimed;
  }
}

static double seconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec + 1e-9 * now.tv_nsec;
}

static void *help(void *unused) {
  for (;;) {
    claim_columns();
    // A forward's next product comes sooner than a sleeping thread wakes.
    double bedtime = seconds() + 500e-6;
    while (!pool.unclaimed && seconds() < bedtime) sched_yield();
    if (pool.unclaimed) continue;
    pthread_mutex_lock(&pool.bed);
    pool.asleep++;
    while (!pool.unclaimed) pthread_cond_wait(&pool.alarm, &pool.bed);
    pool.asleep--;
    pthread_mutex_unlock(&pool.bed);
  }
  return unused;
}

static void run(Product *p, int shares_per_thread) {
  int small = (double)(p->m + 4) * p->n * p->k < 5e5;
  if (small || !pool.helpers || pthread_mutex_trylock(&pool.owner)) {
    p->columns(p, 0, p->n);
    return;
  }
  int share = (p->n - 1) / (shares_per_thread * (pool.helpers + 1));
  p->stride = (share / (2 * LANES) + 1) * 2 * LANES;
  pool.product = p;
  pool.unclaimed = pool.unfinished = (p->n + p->stride - 1) / p->stride;
  if (pool.asleep) {
    pthread_mutex_lock(&pool.bed);
    pthread_cond_broadcast(&pool.alarm);
    pthread_mutex_unlock(&pool.bed);
  }
  claim_columns();
  while (pool.unfinished) sched_yield();
  pthread_mutex_unlock(&pool.owner);
}

// ---- Packed weights. A panel holds two vectors of columns for each k, in the order that they are
// read. A row's sums don't depend on the rows beside it, so batching can't change a bit of them.

typedef struct {
  uint64_t signature[2];
  int32_t bits;     // 32, 16 (bfloat16), or 8, 4, 2 (codes). A word holds its lane of 32 / bits vectors
  int32_t group;    // for codes, the k that share scales and biases, which precede those codes
  int32_t gated;    // the vectors are gate and up columns, and the result is this activation of them
  int32_t columns;  // a gated product that asks for twice as many gets the gate and up themselves
  int32_t sizes[8];  // a job's arguments. With weights, the first says that the codes are mxfp4's
} Header;

enum { OF_ROWS, ZEROS = -1, GROUPED = -2, CONVOLVE = -3, RECUR = -4 };  // jobs, in place of bits
enum { SILU = 1, GELU };

static int panel_width(int gated) { return gated ? LANES : 2 * LANES; }

static long panel_vectors(long k, int bits, int group) {
  return k * bits / 16 + (group ? k / group * 4 : 0);
}

long stepfuse_packed_bytes(long n, long k, int bits, int group, int gated) {
  long panels = (n + panel_width(gated) - 1) / panel_width(gated);
  return sizeof(Header) + panels * panel_vectors(k, bits, group) * sizeof(floats);
}

// `sources` has the weights, [n, k] or [2n, k] with the gate first, then float32 scales and biases
// if they are affine. `packed` starts out zeroed.
void stepfuse_pack(long n, long k, int bits, int group, int gated, int mxfp4,
                   const void *sources[3], Header *packed) {
  *packed = (Header){{signature[0], signature[1]}, bits, group, gated, n, {mxfp4}};
  long span = group ? group : k;
  for (long row = 0; row < (gated ? 2 * n : n); row++) {
    long column = row % n, half = gated ? row / n : column / LANES % 2;
    uint32_t *lane = (uint32_t *)(packed + 1) + column % LANES +
                     column / panel_width(gated) * panel_vectors(k, bits, group) * LANES;
    for (long first = row * k; first < (row + 1) * k; first += span) {
      for (int source = 1; group && source < 3; source++, lane += 2 * LANES) {
        lane[half * LANES] = ((const uint32_t *)sources[source])[first / group];
      }
      for (long i = 0; i < span; i++) {
        long from = (first + i) * bits, to = (2 * i + half) * bits;
        uint32_t word = bits == 16 ? ((const uint16_t *)sources[0])[first + i]
                                   : ((const uint32_t *)sources[0])[from >> 5] >> (from & 31);
        lane[(to >> 5) * LANES] |= (word & (~0u >> (32 - bits))) << (to & 31);
      }
      lane += span * bits / 16 * LANES;
    }
  }
}

INLINE void dequantise(const floats *from, floats *to, long k, int bits, int group, int mxfp4) {
  for (long done = 0; done < k; done += group) {
    floats scales[2] = {from[0], from[1]}, biases[2] = {from[2], from[3]};
    from += 4;
    for (int word = 0; word < group * bits / 16; word++, from++) {
      __builtin_prefetch((const char *)from + 1024);
#pragma GCC unroll 16
      for (int i = 0; i < 32 / bits; i++) {
        ints codes = (ints)((words)*from >> (i * bits)) & ((1 << bits) - 1);
        if (mxfp4) {  // a sign, and one of 0, 1, 2, 3, 4, 6, 8 and 12 halves
          ints size = (ints)(((words){} + 0xC8643210u) >> (words)((codes & 7) * 4)) & 15;
          codes = (size ^ (codes > 7)) - (codes > 7);
        }
        *to++ = __builtin_convertvector(codes, floats) * scales[i % 2] + biases[i % 2];
      }
    }
  }
}

INLINE floats exponential(floats x) {
  // exp(x) = 2^whole * exp(rest), with |rest| <= ln(2) / 2. Past 87 the exponent would overflow.
  ints sign = (ints)x & INT32_MIN, size = (ints)x & INT32_MAX, limit = (ints)((floats){} + 87.f);
  ints outside = (floats)size > 87.f;
  floats y = (floats)(sign | (size & ~outside) | (limit & outside));
  floats rounded = y * 1.44269504f + 12582912.f, whole = rounded - 12582912.f;
  floats rest = y - whole * 0.693359375f + whole * 2.12194440e-4f, series = (floats){} + 1.f;
  for (int term = 7; term; term--) series = 1.f + series * rest * (1.f / term);
  return series * (floats)(((words)rounded + 127) << 23);
}

INLINE floats silu(floats x) { return x / (1.f + exponential(-x)); }

INLINE floats activate(floats x, int gated) {
  if (gated == SILU) return silu(x);
  return x / (1.f + exponential(x * (-1.5957691f - 0.07135481f * x * x)));  // GELU by tanh
}

INLINE void panel_rows(const Product *p, const floats *panel, int row, int column, int rows,
                       int narrow) {
  floats first[ROWS] = {}, second[ROWS] = {};
  const float *a = p->a + row * p->lda;
  for (long i = 0; i < p->k; i++, panel += narrow ? 1 : 2) {
    __builtin_prefetch((const char *)panel + 2048);
    floats x = narrow ? (floats)((words)panel[0] << 16) : panel[0];
    floats y = narrow ? (floats)((words)panel[0] & 0xffff0000u) : panel[1];
#pragma GCC unroll 8
    for (int r = 0; r < rows; r++) {
      first[r] += a[r * p->lda + i] * x;
      second[r] += a[r * p->lda + i] * y;
    }
  }
  int gated = ((const Header *)p->b)->gated, width = MIN(panel_width(gated), p->n - column);
#pragma GCC unroll 8
  for (int r = 0; r < rows; r++) {
    floats sums[2] = {first[r], second[r]};
    float *out = p->c + (row + r) * p->ldc + column;
    if (p->halves) memcpy(out + p->n, sums + 1, width * sizeof(float));
    else if (gated) sums[0] = activate(sums[0], gated) * sums[1];
    memcpy(out, sums, width * sizeof(float));
  }
}

static void packed_columns(const Product *p, int from, int to) {
  const Header *header = (const Header *)p->b;
  int bits = header->bits, group = header->group, narrow = bits == 16, mxfp4 = header->sizes[0];
  int width = panel_width(header->gated);
  floats *scratch = group ? aligned_alloc(sizeof(floats), 2 * p->k * sizeof(floats)) : 0;
  for (int column = from; column < to; column += width) {
    const floats *panel = (const floats *)(header + 1);
    panel += column / width * panel_vectors(p->k, bits, group);
    if (bits == 2) dequantise(panel, scratch, p->k, 2, group, 0);
    if (bits == 4 && mxfp4) dequantise(panel, scratch, p->k, 4, group, 1);
    if (bits == 4 && !mxfp4) dequantise(panel, scratch, p->k, 4, group, 0);
    if (bits == 8) dequantise(panel, scratch, p->k, 8, group, 0);
    if (group) panel = scratch;
    for (int row = 0; row < p->m; row += ROWS) {
#define CASE(rows)                                                 \
  case rows:                                                       \
    narrow ? panel_rows(p, panel, row, column, MIN(rows, ROWS), 1) \
           : panel_rows(p, panel, row, column, MIN(rows, ROWS), 0); \
    break;
      switch (MIN(ROWS, p->m - row)) {
        CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) CASE(7) CASE(8)
      }
    }
  }
  free(scratch);
}

// ---- Experts, each packed as a layer is. Every row's chosen ones follow the header.

typedef struct __attribute__((packed)) {
  const char *first;
  int32_t stride, experts, chosen;  // the stride between experts counts 256 bytes
} Grouped;

// A has the rows sorted by expert, and the context says where each expert's rows end.
static void grouped_columns(const Product *p, int from, int to) {
  const Grouped *g = (const Grouped *)((const Header *)p->b)->sizes;
  const int *ends = p->context;
  for (long expert = 0, row = 0; expert < g->experts; row = ends[expert++]) {
    Product own = *p;
    own.b = (const float *)(g->first + expert * g->stride * 256);
    own.a += row * p->lda, own.c += row * p->ldc, own.m = ends[expert] - row;
    if (own.m) packed_columns(&own, from, to);
  }
}

static void grouped(const Product *p) {
  const Header *header = (const Header *)p->b;
  const Grouped *g = (const Grouped *)header->sizes;
  const int32_t *chosen = (const int32_t *)(header + 1);
  long pairs = (long)p->m * g->chosen, k = p->k, n = p->n / g->chosen;
  int *ends = calloc(g->experts + 1 + pairs, sizeof(int)), *places = ends + g->experts + 1;
  float *in = malloc(pairs * (k + n) * sizeof(float)), *out = in + pairs * k;
  for (long pair = 0; pair < pairs; pair++) ends[chosen[pair] + 1]++;
  for (int expert = 1; expert < g->experts; expert++) ends[expert] += ends[expert - 1];
  for (long pair = 0; pair < pairs; pair++) {
    places[pair] = ends[chosen[pair]]++;
    memcpy(in + places[pair] * k, p->a + pair / g->chosen * p->lda, k * sizeof(float));
  }
  Product all = {.m = pairs, .n = n, .k = k, .a = in, .b = p->b, .c = out, .lda = k, .ldc = n};
  all.columns = grouped_columns, all.context = ends;
  run(&all, 2);
  for (long pair = 0; pair < pairs; pair++) {
    memcpy(p->c + pair * n, out + places[pair] * n, n * sizeof(float));
  }
  free(in), free(ends);
}

#include "mixers.c"

// ---- Functions of rows, which threads share out as they do columns. They take whole vectors.

static void gated_rows(const Product *p, int from, int to) {
  int gated = ((const Header *)p->b)->sizes[0];
  for (long row = from, count = p->k / 2 / LANES; row < to; row++) {
    const floats *in = (const floats *)(p->a + row * p->lda);
    floats *out = (floats *)(p->c + row * p->ldc);
    for (long i = 0; i < count; i++) out[i] = activate(in[i], gated) * in[count + i];
  }
}

static void softmax_rows(const Product *p, int from, int to) {
  for (long row = from; row < to; row++) {
    const floats *in = (const floats *)(p->a + row * p->lda);
    floats *out = (floats *)(p->c + row * p->ldc), tops = in[0], sums = {};
    int count = p->k / LANES;
    for (int i = 1; i < count; i++) {
      ints higher = in[i] > tops;
      tops = (floats)(((ints)in[i] & higher) | ((ints)tops & ~higher));
    }
    float top = tops[0], sum = 0;
    for (int lane = 1; lane < LANES; lane++) top = tops[lane] > top ? tops[lane] : top;
    for (int i = 0; i < count; i++) {
      floats gap = in[i] - top;  // far below the top, a weight is zero and not a slow subnormal
      sums += out[i] = (floats)((ints)exponential(gap) & ~(gap < -60.f));
    }
    for (int lane = 0; lane < LANES; lane++) sum += sums[lane];
    for (int i = 0; i < count; i++) out[i] *= 1 / sum;
  }
}

// ---- Ordinary matrices.

static void streamed_columns(const Product *p, int from, int to) {
  typedef float quad __attribute__((vector_size(16)));
  for (long column = from; column < to; column++) {
    const float *b = p->b + column * p->ldb;
    for (long row = 0; row < p->m; row++) {
      const float *a = p->a + row * p->lda;
      union { floats whole; quad part[LANES / 4]; } sums = {};
      for (long i = 0; i < p->k; i += LANES) {
        __builtin_prefetch(b + i + 512);
        sums.whole += *(const floats *)(a + i) * *(const floats *)(b + i);
      }
      quad sum = sums.part[0];
      for (int i = 1; i < LANES / 4; i++) sum += sums.part[i];
      p->c[row * p->ldc + column] = (sum[0] + sum[2]) + (sum[1] + sum[3]);
    }
  }
}

// Two vectors of columns, for all rows and a stretch of k. It adds to C, unless the stretch is first.
INLINE void tile_rows(const Product *p, const float *b, long ldb, long from, long to, int column,
                      int row, int rows) {
  floats first[ROWS] = {}, second[ROWS] = {};
  const float *a = p->a + row * p->lda;
  for (long i = from; i < to; i++, b += ldb) {
    __builtin_prefetch(b + DEPTH * ldb);
#pragma GCC unroll 8
    for (int r = 0; r < rows; r++) {
      first[r] += a[r * p->lda + i] * ((const floats *)b)[0];
      second[r] += a[r * p->lda + i] * ((const floats *)b)[1];
    }
  }
#pragma GCC unroll 8
  for (int r = 0; r < rows; r++) {
    floats *out = (floats *)(p->c + (row + r) * p->ldc + column);
    if (from) first[r] += out[0], second[r] += out[1];
    out[0] = first[r], out[1] = second[r];
  }
}

static void tile(const Product *p, const float *b, long ldb, long from, long to, int column, int row) {
#define TILE(rows)                                                \
  case rows:                                                      \
    tile_rows(p, b, ldb, from, to, column, row, MIN(rows, ROWS)); \
    break;
  switch (MIN(ROWS, p->m - row)) {
    TILE(1) TILE(2) TILE(3) TILE(4) TILE(5) TILE(6) TILE(7) TILE(8)
  }
}

// Weights times values: B is narrow, and is read where it lies.
static void narrow_columns(const Product *p, int from, int to) {
  for (long i = 0; i < p->k; i += DEPTH) {
    for (int row = 0; row < p->m; row += ROWS) {
      for (int column = from; column < to; column += 2 * LANES) {
        tile(p, p->b + i * p->ldb + column, p->ldb, i, MIN(i + DEPTH, p->k), column, row);
      }
    }
  }
}

// Queries times keys: B is shallow, and is turned a few columns at a time.
static void shallow_columns(const Product *p, int from, int to) {
  _Alignas(64) float turned[DEPTH / (2 * LANES)][HEAD][2 * LANES];
  for (int start = from; start < to; start += DEPTH) {
    int count = MIN(DEPTH, to - start);
    for (int at = 0; at < count; at++) {
      const float *b = p->b + (start + at) * p->ldb;
      for (int i = 0; i < p->k; i += 16) __builtin_prefetch(b + DEPTH * p->ldb + i);
      for (int i = 0; i < p->k; i++) turned[at / (2 * LANES)][i][at % (2 * LANES)] = b[i];
    }
    for (int row = 0; row < p->m; row += ROWS) {
      for (int at = 0; at < count; at += 2 * LANES) {
        tile(p, turned[at / (2 * LANES)][0], 2 * LANES, 0, p->k, start + at, row);
      }
    }
  }
}

static void blas_columns(const Product *p, int from, int to) {
  const float *b = p->b + from * (p->b_form == PLAIN ? 1 : p->ldb);
  blas(p->order, p->a_form, p->b_form, p->m, to - from, p->k, p->alpha, p->a, p->lda, b, p->ldb,
       p->beta, p->c + from, p->ldc);
}

// Whole pages go back to the kernel, which gives zeroed ones when they are first touched.
static void clear_lazily(char *memory, size_t size) {
  size_t page = sysconf(_SC_PAGESIZE), head = MIN(-(uintptr_t)memory % page, size);
  size_t pages = (size - head) / page * page;
  if (pages >= 4 << 20) madvise(memory + head, pages, MADV_HUGEPAGE);  // far fewer faults
  if (madvise(memory + head, pages, MADV_DONTNEED)) pages = 0;
  memset(memory, 0, head);
  memset(memory + head + pages, 0, size - head - pages);
}

static void run_job(Product *p, const Header *header) {
  switch (header->bits) {
    case OF_ROWS:
      p->columns = header->sizes[0] ? gated_rows : softmax_rows, p->n = p->m, p->m = 16;
      return run(p, p->n > ROWS ? 8 : 4);
    case ZEROS:
      return clear_lazily((char *)p->c, sizeof(float) * p->m * p->n);
    case GROUPED:
      return grouped(p);
    case CONVOLVE:
      p->columns = convolve_channels, p->k = 16;  // which now only says how much work there is
      return run(p, 1);
    case RECUR:
      p->columns = recur_lines, p->k = 8 * ((const Recurrence *)header->sizes)->key_dim;
      run(p, 4);
      return log_uncommitted(p);
  }
}

void cblas_sgemm(int order, int a_form, int b_form, int m, int n, int k, float alpha,
                 const float *a, int lda, const float *b, int ldb, float beta, float *c, int ldc) {
  Product p = {order, a_form, b_form, m, n, k, alpha, beta, a, b, c, lda, ldb, ldc, blas_columns};
  int rows = a_form == PLAIN || (m == 1 && lda == 1);  // MLX may call a vector transposed
  int bare = rows && alpha == 1 && beta == 0, linear = bare && b_form == TRANSPOSED;
  if (order != ROW_MAJOR) {
    blas_columns(&p, 0, n);
  } else if (linear && (long)n * k >= 4 && !memcmp(b, signature, sizeof signature)) {
    p.columns = packed_columns;
    const Header *header = (const Header *)b;
    if (header->bits <= 0) return run_job(&p, header);
    if (n > header->columns) p.n = header->columns, p.halves = 1;
    run(&p, m > ROWS ? 8 : 4);
  } else if (linear && m <= 4 && k % LANES == 0) {
    p.columns = streamed_columns;
    run(&p, 4);
  } else if (bare && k && (linear ? k : n) <= HEAD && n % (2 * LANES) == 0) {
    p.columns = linear ? shallow_columns : narrow_columns;
    run(&p, linear ? 4 : 1);
  } else {
    run(&p, 1);
  }
}

// `random` is 16 bytes that mark packed weights: no ordinary matrix starts with them.
void stepfuse_start(sgemm *single_threaded, int threads, const void *random) {
  blas = single_threaded;
  memcpy(signature, random, sizeof signature);
  pthread_t thread;
  while (pool.helpers < threads - 1 && !pthread_create(&thread, 0, help, 0)) {
    pthread_detach(thread);
    pool.helpers++;
  }
}
