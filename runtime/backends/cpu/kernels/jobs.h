// How work arrives: as a call of cblas_sgemm, whose B may be a header in place of a matrix.

// As calls.py numbers them.
enum {
  PRODUCT, LOOK_UP, EXPERTS, ATTEND, LAYERS, ADD_NORM, ACTIVATE, SOFTMAX, CONVOLVE, RECUR, ZEROS,
  LINEAR, LAYER_NORM, AFTER_ATTENTION, ATTEND_WHOLE, HALF_LAYER
};

// The job's int32 tables follow this.
typedef struct {
  uint64_t signature[2];
  int32_t job, arguments[11];
} Header;

// C is [m, n], A is [m, k], and B is [k, n].
typedef struct {
  int order, a_form, b_form, m, n, k;
  float alpha, beta;
  const float *a, *b;
  float *c;
  long lda, ldb, ldc;
} Call;

// Arguments and tables are made of 32-bit words, so an address in them may be out of line.
#define UNALIGNED __attribute__((packed, aligned(4), may_alias))

INLINE const void *arguments_of(const Call *p) { return ((const Header *)p->b)->arguments; }

INLINE const int32_t *tables_of(const Call *p) { return (const int32_t *)((const Header *)p->b + 1); }

// An argument that is -1, or says where some floats start among the tables.
INLINE const float *floats_at(const Call *p, int offset) {
  return offset < 0 ? 0 : (const float *)(tables_of(p) + offset);
}

static void *allocate(long size) { return aligned_alloc(64, PIECES(size + 1, 64) * 64); }
