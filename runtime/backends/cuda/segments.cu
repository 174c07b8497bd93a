// Reaches blocks of KV by their addresses. MLX never sees these reads and writes.
//
// A block has `size[0]` vectors of 16 bytes. The thread blocks with one x share a block of KV.

// == address

out[0] = reinterpret_cast<size_t>(segment);

// == copy_out

const uint4* from = reinterpret_cast<const uint4*>(addresses[blockIdx.x]);
uint4* to = reinterpret_cast<uint4*>(out) + size_t(blockIdx.x) * size[0];
for (int i = blockIdx.y * 256 + threadIdx.x; i < size[0]; i += gridDim.y * 256) to[i] = from[i];

// == copy_in
// With a `size[1]` of 0, every block gets the same content.

const uint4* from = reinterpret_cast<const uint4*>(content) + size_t(blockIdx.x) * size[1];
uint4* to = reinterpret_cast<uint4*>(addresses[blockIdx.x]);
for (int i = blockIdx.y * 256 + threadIdx.x; i < size[0]; i += gridDim.y * 256) to[i] = from[i];
done[0] = 1;
