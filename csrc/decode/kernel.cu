// Decode for Hopper: one token for each request, for all three rules, alone or as a fused layer step. K = V = 128.
//
//   q, k, v = silu(conv(x))                              the layer step only
//   S       = S * exp(g)                                 after the ring's pending entries, if there is a ring
//   u       = beta * (v - S k), or v for Lightning
//   o       = scale * (S q + u (k . q))                  then the gated RMSNorm of a layer step
//   S       = S + outer(u, k)                            stored, or left as one more entry of the ring
//
// Taking o before the update lets S k and S q share one reduction. The time goes into moving the state, once in and
// once out. A head is four tiles of 32 rows, and a block takes one, two or all four (Config). Of a v-last pool it
// can take as many whole lines instead (lines.cuh), and a small batch can go in thinner bands (band.cuh). All
// arithmetic is fp32, and in the same order.
//
// Who waits for whom. A warp waits for its own lines of a tile. A block's threads meet when q, k, v and the gates are
// in shared memory, for each tile of a v-last pool, and twice by lines; a step that defers its write meets only for the
// ring's overlaps and after its last tile. The blocks of a layer step that share a key head are a cluster: they meet
// once, before the first of them overwrites the convolution's history and before any sends its outputs to the first
// block of its head, which waits for them and applies the norm. Blocks that split a head's lines are in a cluster too,
// and send each other their shares of S k and S q instead.
//
// This file is built once for each PLA_STORED, PLA_KEYS_LAST and PLA_LAYER.

#include <cuda_runtime.h>

#include "common/shared_limit.cuh"
#include "decode/band.cuh"
#include "decode/early_start.cuh"
#include "decode/prefetch.cuh"
#include "decode/step.cuh"

namespace pla::decode {

// The fewest with which a thread does not spill, or more for a ring, whose shared memory limits its blocks.
template <typename Config>
constexpr int registers() {
  if (!Config::kUsual) return Config::kLayer ? 255 : 128;
  if (Config::kLayer && Config::kWholeHead) return 128;
  if (Config::kByLines) return Config::kDepth == 4 ? 128 : Config::kDepth == 2 ? 80 : Config::kLayer ? 72 : 64;
  if (Config::kLayer) return 96;
  if (Config::kDepth == 1) return 64;
  if (Config::kRing) return Config::kGroups > 1 ? 80 : 128;
  return 96;
}

// Enough blocks on a multiprocessor that the loads of some overlap the arithmetic of others.
template <typename Config>
constexpr int resident_blocks() {
  return std::min(65536 / (Config::kThreads * registers<Config>()), 200 * 1024 / Tiles<Config>::kBytes);
}

template <typename Config>
__global__ __launch_bounds__(Config::kThreads, resident_blocks<Config>()) void step_kernel(
    const __grid_constant__ Params<Config::kUsual> params) {
  __shared__ Shared<Config> shared;
  Place place = first_place<Config>(params);
  if (__builtin_expect(place.request < params.prefetching_requests, false)) prefetch<Config>(params, place);
  if constexpr (Config::kLayer && !Config::kByLines) set_up_gathering(shared, place);
  if constexpr (Config::kSendsSums) expect_partial_sums(shared, place);
  ptx::wait_for_earlier_kernels();

  const int heads = Config::kLayer && Config::kWholeHead ? params.heads_per_block : 1;
#pragma unroll 1
  for (int turn = 0; turn < heads; ++turn, ++place.head) {
    if (turn) __syncthreads();
    step_head(params, shared, place, turn == 0);
  }
}

template <typename Config>
__global__ __launch_bounds__(Config::kThreads) void flush_kernel(
    const __grid_constant__ Params<Config::kUsual> params) {
  __shared__ PendingDecay decay;
  Place place = first_place<Config>(params);
  const Slot slot(params.initial, place.request);
  if (slot.is_padding(params.initial)) return;
  place.row = slot.row;
  place.is_live = true;

  TileQueue<Config> tiles(params, place);
  PendingUpdates<Config> pending(params.ring);
  pending.fetch_count(place);
  if (pending.count()) {
    tiles.start(params, place);
    pending.load_entries(place, tiles, decay);
  }
  __syncthreads();
  pending.store_count(place, 0);
  if (!pending.count()) return;

  const Share<Config> share;
#pragma unroll 1
  for (int level = 0; level < Config::kDepth; ++level) {
    const uint32_t first_row = (first_tile<Config>(place) + level) * kTileRows + share.row;
    const Tile tile = pending.take_true_tile(tiles, level, first_row, share, decay);
    store_tile<Config>(params, tile, place.row, place.head, first_row, share.key);
  }
}

inline bool is_flush(const DecodeArguments& call) { return !call.q.data; }

// A cluster has as many of a group's heads as divide it and fit, and each block takes the rest in turn.
inline int heads_in_cluster(int group, int blocks_per_head) {
  constexpr int kMaxCluster = 8;
  int heads = std::min(group, kMaxCluster / blocks_per_head);
  while (group % heads) --heads;
  return heads;
}

// A step that empties its ring is slow to take its tiles. Another stage keeps its loads ahead, but is not worth a
// second round of blocks.
template <typename Config>
void lend_spare_stage(typename Config::Params& params, int& dynamic_bytes, int64_t blocks, int cluster_size,
                      int multiprocessors) {
  constexpr int kSpareBytes = TileQueue<Config>::kSpareBytes;
  static_assert(TileQueue<Config>::kBytes + kMaxRingCapacity * sizeof(Entry) + kSpareBytes <= kMostSharedBytes);
  const int offset = (dynamic_bytes + kSharedAlignment - 1) / kSharedAlignment * kSharedAlignment;
  if (kSpareBytes &&
      all_fit_at_once(blocks, offset + kSpareBytes + sizeof(Shared<Config>), cluster_size, multiprocessors)) {
    params.ring.spare_offset = offset;
    dynamic_bytes = offset + kSpareBytes;
  }
}

template <typename Config, auto kKernel, int kTileBytes = Tiles<Config>::kBytes,
          int kResidentBlocks = resident_blocks<Config>()>
const char* launch(const DecodeArguments& call, typename Config::Params& params, cudaStream_t stream) {
  int parallel_heads = params.group;
  if (Config::kLayer) parallel_heads = call.serial_heads ? 1 : heads_in_cluster(params.group, Config::kBlocksPerHead);
  const unsigned blocks_per_key_head = parallel_heads * Config::kBlocksPerHead;
  params.heads_per_block = params.group / parallel_heads;
  params.is_cluster = Config::kLayer && blocks_per_key_head > 1;
  if (!Config::kWholeHead && params.heads_per_block > 1) return "this call needs blocks of whole heads";

  const unsigned cluster_size = Config::kLayer ? blocks_per_key_head : Config::kSendsSums ? Config::kBlocksPerHead : 1;
  const int64_t blocks = int64_t{call.requests} * call.heads * blocks_per_key_head;
  int dynamic_bytes = kTileBytes + call.ring.capacity * params.ring.entry_bytes;
  if constexpr (Config::kRing) {
    if (!is_flush(call)) lend_spare_stage<Config>(params, dynamic_bytes, blocks, cluster_size, call.multiprocessors);
  }
  cudaLaunchAttribute attributes[2];
  unsigned count = 0;
  const auto early =
      call.pdl ? early_start<Config>(blocks, kResidentBlocks, cluster_size, call.multiprocessors) : std::nullopt;
  if (early) {
    dynamic_bytes = std::max(dynamic_bytes, early->least_shared_bytes - int{sizeof(Shared<Config>)});
    params.prefetched_bytes = early->prefetched_bytes;
    params.prefetching_requests = call.multiprocessors * kResidentBlocks / (blocks_per_key_head * call.heads);
    attributes[count] = {.id = cudaLaunchAttributeProgrammaticStreamSerialization};
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (cluster_size > 1) {
    attributes[count] = {.id = cudaLaunchAttributeClusterDimension};
    attributes[count++].val.clusterDim = {cluster_size, 1, 1};
  }

  constexpr int kMaxGridZ = 65535;
  static_assert(kTileBytes <= kMostSharedBytes);
  cudaError_t error = raise_shared_memory_limit<kMostSharedBytes, kKernel>();
  for (; error == cudaSuccess && params.first_request < call.requests; params.first_request += kMaxGridZ) {
    const cudaLaunchConfig_t config = {
        .gridDim = dim3(blocks_per_key_head, call.heads, std::min(call.requests - params.first_request, kMaxGridZ)),
        .blockDim = dim3(Config::kThreads),
        .dynamicSmemBytes = static_cast<size_t>(dynamic_bytes),
        .stream = stream,
        .attrs = attributes,
        .numAttrs = count};
    void* arguments[] = {&params};
    error = cudaLaunchKernelExC(&config, reinterpret_cast<const void*>(kKernel), arguments);
  }
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}

template <bool kUsual, int kGroups, int kDepth, bool kRing = false>
using Built = Config<PLA_STORED, PLA_KEYS_LAST, PLA_LAYER, kUsual, kGroups, kDepth, kRing>;

template <bool kUsual, int kDepth>
using SplitKeys = Config<PLA_STORED, false, PLA_LAYER, kUsual, 1, kDepth, false, true>;

template <typename Config, typename... Others>
const char* launch_one_of(const DecodeArguments& call, typename Config::Params& params, cudaStream_t stream) {
  if (call.warpgroups == Config::kGroups && depth_of(call) == Config::kDepth)
    return launch<Config, step_kernel<Config>>(call, params, stream);
  if constexpr (sizeof...(Others) > 0) return launch_one_of<Others...>(call, params, stream);
  else return "there is no kernel with these warpgroups and this depth";
}

template <bool kUsual>
const char* launch_step(const DecodeArguments& call, Params<kUsual>& params, cudaStream_t stream) {
  if (call.ring.capacity)
    return launch_one_of<Built<kUsual, 1, 4, true>, Built<kUsual, 2, 2, true>>(call, params, stream);
  if constexpr (kUsual && !PLA_LAYER && std::is_same_v<PLA_STORED, float>) {
    using Bands = BandConfig<PLA_KEYS_LAST>;
    if (call.bands && leaves_room<Bands>(call))
      return launch<Bands, band_kernel<Bands>, 0, Bands::kResidentBlocks>(call, params, stream);
  }
  if constexpr (!PLA_KEYS_LAST) {
    if (call.split_keys) return launch_one_of<SplitKeys<kUsual, 1>, SplitKeys<kUsual, 2>>(call, params, stream);
  }
  return launch_one_of<Built<kUsual, 1, 1>, Built<kUsual, 1, 2>, Built<kUsual, 1, 4>, Built<kUsual, 2, 2>>(call, params,
                                                                                                           stream);
}

}  // namespace pla::decode

// Launches on the current device. Returns null, or what went wrong.
extern "C" __attribute__((visibility("default"))) const char* pla_launch(const pla::DecodeArguments* call,
                                                                         cudaStream_t stream) {
  using namespace pla::decode;
  if (call->requests == 0) return nullptr;
  if (!is_flush(*call) && is_usual(*call)) {
    Converter<true> convert;
    Params<true> params = make_params(*call, convert);
    if (convert.all_fit) return launch_step(*call, params, stream);
  }
  Converter<false> convert;
  Params<false> params = make_params(*call, convert);
#if !PLA_LAYER
  using Flush = Built<false, 1, 4, true>;
  if (is_flush(*call)) return launch<Flush, flush_kernel<Flush>>(*call, params, stream);
#endif
  return launch_step(*call, params, stream);
}
