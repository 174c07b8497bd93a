// The cblas_sgemm that MLX's Linux build calls, in place of the reference BLAS that it bundles.
//
// If B starts with our signature, it is packed weights or asks for another job. So MLX orders all of
// our kernels among its own operations. The other files are compiled as parts of this one.

#define _GNU_SOURCE
#include <sys/mman.h>

#include "vectors.h"
#include "jobs.h"
#include "threads.c"
#include "matrices.c"
#include "rows.c"
#include "panels.c"
#include "tiles.c"
#include "outputs.c"
#include "tall.c"
#include "products.c"
#include "experts.c"
#include "codecs.c"
#include "attention.c"
#include "layers.c"
#include "mixers.c"
#include "encoder.c"

static uint64_t signature[2];

// Whole pages go back to the kernel, which gives zeroed ones when they are first touched.
static void clear_lazily(char *memory, size_t size) {
  size_t page = sysconf(_SC_PAGESIZE), head = MIN(-(uintptr_t)memory % page, size);
  size_t pages = (size - head) / page * page;
  if (pages >= 4 << 20) madvise(memory + head, pages, MADV_HUGEPAGE);  // far fewer faults
  if (madvise(memory + head, pages, MADV_DONTNEED)) pages = 0;
  memset(memory, 0, head);
  memset(memory + head + pages, 0, size - head - pages);
}

static void run_job(const Call *p) {
  const Weights *weights = (const Weights *)p->b;
  switch (((const Header *)p->b)->job) {
    case PRODUCT:  // a gated one that asks for twice its outputs gets the gate and up themselves
      return multiply((Linear){weights}, p->a, p->m, p->c, p->n > weights->outputs);
    case LOOK_UP: return parallel(look_up_rows, p, p->m, 1, 32 * p->n);
    case EXPERTS: return experts_job(p);
    case ATTEND: return attend_job(p);
    case LAYERS: return layers_job(p);
    case HALF_LAYER: return half_layer_job(p);
    case ADD_NORM: return add_norm_job(p);
    case ACTIVATE: return activate_halves(p->a, p->m, p->n, *(const int32_t *)arguments_of(p), p->c);
    case SOFTMAX: return parallel(softmax_rows, p, p->m, 1, 8 * p->k);
    case CONVOLVE: return convolve_job(p);
    case RECUR: return recur_job(p);
    case ZEROS: return clear_lazily((char *)p->c, sizeof(float) * p->m * p->n);
    case LINEAR: return linear_job(p);
    case LAYER_NORM: return layer_norm(p, p->a, p->m, *(const float *)arguments_of(p), p->c);
    case AFTER_ATTENTION: return after_attention_job(p);
    case ATTEND_WHOLE: return attend_whole_job(p);
  }
}

void cblas_sgemm(int order, int a_form, int b_form, int m, int n, int k, float alpha,
                 const float *a, int lda, const float *b, int ldb, float beta, float *c, int ldc) {
  Call p = {order, a_form, b_form, m, n, k, alpha, beta, a, b, c, lda, ldb, ldc};
  int rows = a_form == PLAIN || (m == 1 && lda == 1);  // MLX may call a vector transposed
  int plain = order == ROW_MAJOR && rows && alpha == 1;
  int may_be_ours = plain && b_form == TRANSPOSED && (long)n * k >= 4;
  if (may_be_ours && !memcmp(b, signature, sizeof signature)) run_job(&p);
  else multiply_matrices(&p, plain && beta == 0);
}

// `random` is 16 bytes that mark our headers: no ordinary matrix starts with them.
void stepfuse_start(sgemm *single_threaded, int threads, const void *random) {
  blas = single_threaded;
  memcpy(signature, random, sizeof signature);
  start_threads(threads);
}
