// Multi-head latent attention. Queries are taken into the latents' space and results out of it, a product for each
// head, so that keys and values are never expanded. Prompts go the same way as single tokens, and get the same bits.
#pragma once

#include "attend_latents.h"
#include "batch.h"
#include "linear.h"
#include "norm.h"
#include "rotary.h"

// `MlaSpec` of backend.py.
struct MlaSpec {
  const float *rotary, *norm;
  Index num_positions, rotary_dim;
  double eps, scale, cache_scale;
};

class Mla {
 public:
  // The stacks have a member for each head.
  Mla(const MlaSpec& spec, const Matrix<Bfloat16>& to_latent, const Matrix<Bfloat16>& from_latent, const Latents& cache,
      const Batch& batch)
      : spec_(spec), to_latent_(to_latent), from_latent_(from_latent), cache_(cache), batch_(batch),
        num_heads_(to_latent.stack), rank_(to_latent.outputs), head_dim_(to_latent.inputs + spec.rotary_dim) {}

  void run(Pool& pool, const float* queries, const float* latents, float* out) const {
    static thread_local Scratch<float> absorbed_scratch, mixed_scratch;
    batch_.check_indices(cache_.num_blocks);
    require(all_below(batch_.positions, batch_.num_tokens, spec_.num_positions),
            "a position is outside the rotary table");
    if (batch_.num_tokens == 0) return;
    float* absorbed = absorbed_scratch.reserve(batch_.num_tokens * num_heads_ * cache_.size);
    float* mixed = mixed_scratch.reserve(batch_.num_tokens * num_heads_ * rank_);

    pool.run_rows(batch_.num_tokens, cache_.size + num_heads_ * spec_.rotary_dim,
                  [&](Index token) { rotate_and_cache(token, queries, latents, absorbed); });
    multiply_heads(pool, to_latent_, queries, head_dim_, absorbed, cache_.size);
    const std::vector<RowGroup> groups = plan_groups(absorbed, mixed);
    if (Index(groups.size()) < 2 * pool.size() && pool.size() > 1) attend_by_segments(pool, groups);
    else pool.run(groups.size(), [&](Index index) { attend(groups[index]); });
    multiply_heads(pool, from_latent_, mixed, rank_, out, from_latent_.outputs);
    pass_on_nan(latents, cache_.size, batch_.num_tokens, out, num_heads_ * from_latent_.outputs);
    pass_on_nan(queries, num_heads_ * head_dim_, batch_.num_tokens, out, num_heads_ * from_latent_.outputs);
  }

 private:
  // Caches the token's latent, and writes the end of each of its absorbed queries.
  void rotate_and_cache(Index token, const float* queries, const float* latents, float* absorbed) const {
    static thread_local Scratch<float> scratch;
    const Index size = cache_.size, rotary_dim = spec_.rotary_dim;
    const float *angles = spec_.rotary + batch_.positions[token] * rotary_dim, *given = latents + token * size;
    float* latent = scratch.reserve(size);
    norm_row(given, spec_.norm, rank_, spec_.eps, latent);
    rotate(given + rank_, angles, rotary_dim, latent + rank_);
    scale_row(latent, 1 / spec_.cache_scale, nullptr, size, latent);
    cache_.write(batch_.slots[token], latent);
    for (Index row = token * num_heads_; row < (token + 1) * num_heads_; ++row)
      rotate(queries + (row + 1) * head_dim_ - rotary_dim, angles, rotary_dim, absorbed + row * size + rank_);
  }

  // Both `x` and `out` are [tokens][heads][their stride].
  void multiply_heads(Pool& pool, const Matrix<Bfloat16>& stack, const float* x, Index x_stride, float* out,
                      Index out_stride) const {
    std::vector<Product<Bfloat16>> products;
    for (Index head = 0; head < num_heads_; ++head)
      products.emplace_back(stack.member(head), kNoActivation,
                            Rows{x + head * x_stride, batch_.num_tokens, num_heads_ * x_stride},
                            out + head * out_stride, num_heads_ * out_stride);
    run_products(pool, products.data(), num_heads_);
  }

  std::vector<RowGroup> plan_groups(const float* absorbed, float* mixed) const {
    std::vector<RowGroup> groups;
    for (Index sequence = 0; sequence < batch_.num_sequences; ++sequence) {
      const Index tokens = batch_.num_queries(sequence), rows = tokens * num_heads_;
      for (Index first = 0; first < rows; first += kGroupRows) {
        const Index row = batch_.query_starts[sequence] * num_heads_ + first;
        groups.push_back({&cache_, batch_.block_table(sequence), absorbed + row * cache_.size, mixed + row * rank_,
                          first, std::min(kGroupRows, rows - first), batch_.context_lengths[sequence] - tokens,
                          num_heads_, rank_, float(spec_.scale), float(spec_.cache_scale)});
      }
    }
    return groups;
  }

  static void attend(const RowGroup& group) {
    static thread_local Scratch<float> scratch;
    float *shares = scratch.reserve(2 * group.shares_floats()), *running = shares + group.shares_floats();
    for (Index segment = 0; segment < group.num_segments(); ++segment) {
      group.attend(segment, shares);
      for (Index row = 0; row < group.rows; ++row) group.gather(row, segment, shares, running);
    }
  }

  // The same arithmetic, for too few groups to keep every thread busy. A round of segments bounds the shares' memory.
  void attend_by_segments(Pool& pool, const std::vector<RowGroup>& groups) const {
    static thread_local Scratch<float> scratch;
    const Index count = groups.size(), per_round = ceil_div(8 * pool.size(), count);
    Index longest = 0, rows = 0;
    for (const RowGroup& group : groups)
      longest = std::max(longest, group.num_segments()), rows = std::max(rows, group.rows);
    const Index floats = rows * Share::floats(rank_);
    float* workspace = scratch.reserve(count * (per_round + 1) * floats);
    auto running = [&](Index group) { return workspace + group * floats; };
    auto shares = [&](Index group, Index segment) { return running((1 + segment % per_round) * count + group); };

    for (Index first = 0; first < longest; first += per_round) {
      const Index end = std::min(first + per_round, longest);
      pool.run((end - first) * count, [&](Index task) {
        const Index group = task % count, segment = first + task / count;
        if (segment < groups[group].num_segments()) groups[group].attend(segment, shares(group, segment));
      });
      pool.run_rows(count * rows, (end - first) * rank_, [&](Index task) {
        const Index group = task / rows, row = task % rows;
        for (Index segment = first; segment < end && row < groups[group].rows; ++segment)
          groups[group].gather(row, segment, shares(group, segment), running(group));
      });
    }
  }

  const MlaSpec& spec_;
  const Matrix<Bfloat16>&to_latent_, &from_latent_;
  const Latents& cache_;
  const Batch& batch_;
  Index num_heads_, rank_, head_dim_;
};

inline void mla(Pool* pool, const MlaSpec* spec, const Matrix<Bfloat16>* to_latent, const Matrix<Bfloat16>* from_latent,
                const Latents* cache, const Batch* batch, const float* queries, const float* latents, float* out) {
  Mla(*spec, *to_latent, *from_latent, *cache, *batch).run(*pool, queries, latents, out);
}
