// A layer's attention: rotate and cache every token, then cut the batch into tiles and share them among threads.
#pragma once

#include "attend.h"
#include "batch.h"
#include "norm.h"
#include "rotary.h"

// `AttentionSpec` of backend.py.
struct Spec {
  const int32_t* first_heads;  // [kv heads + 1]: where each KV head's query heads start
  const float* rotary;         // may be null, as may the other floats
  Index num_positions, rotary_dim;
  const float *query_norm, *key_norm;
  double eps;
  const float* query_scales;
  Index num_query_scales;
  const float *sinks, *cache_scales;
  double scale, logit_cap;
  Index window, norms_values, is_chunked, sees_ahead, has_gate, writes_cache;
};

class Attention {
 public:
  Attention(const Spec& spec, const Cache& cache, const Batch& batch, float* qkv, float* out)
      : spec_(spec), cache_(cache), batch_(batch), qkv_(qkv), out_(out),
        num_heads_(spec.first_heads[cache.num_kv_heads]), query_stride_(1 + spec.has_gate),
        last_visible_(spec.sees_ahead ? batch.last_visible : nullptr) {}

  void run(Pool& pool) const {
    check_indices();
    if (batch_.num_tokens == 0) return;
    pool.run(batch_.num_tokens * cache_.num_kv_heads,
             [&](Index task) { rotate_and_cache(task / cache_.num_kv_heads, task % cache_.num_kv_heads); });
    const std::vector<Span> spans = plan_tiles();
    const Index longest = *std::max_element(batch_.context_lengths, batch_.context_lengths + batch_.num_sequences);
    if (Index(spans.size()) < 2 * pool.size() && longest > 2 * kPartBlocks * kBlockTokens)
      attend_in_parts(pool, spans, ceil_div(longest, kPartBlocks * kBlockTokens));
    else
      pool.run(spans.size(), [&](Index index) { attend(spans[index]); });
    pass_on_nan(qkv_, part_of(1, 0) - qkv_, batch_.num_tokens, out_, num_heads_ * cache_.head_dim);
  }

 private:
  static constexpr Index kPartBlocks = 16;

  // The query rows that one tile attends for.
  struct Span {
    Index sequence, kv_head, first_row, rows;
  };

  void check_indices() const {
    const Batch& b = batch_;
    b.check_indices(cache_.num_blocks);
    require(!spec_.rotary || all_below(b.positions, b.num_tokens, spec_.num_positions),
            "a position is outside the rotary table");
    require(!spec_.query_scales || all_below(b.positions, b.num_tokens, spec_.num_query_scales),
            "a position is outside the query scales");
    for (Index sequence = 0; last_visible_ && sequence < b.num_sequences; ++sequence)
      for (Index token = b.query_starts[sequence]; token < b.query_starts[sequence + 1]; ++token)
        require(index_of(sequence, token) <= last_visible_[token] && last_visible_[token] < b.context_lengths[sequence],
                "a last visible token is before its own or after the step's");
  }

  Index group_size(Index kv_head) const { return spec_.first_heads[kv_head + 1] - spec_.first_heads[kv_head]; }

  // Where a token of the step stands in its sequence.
  Index index_of(Index sequence, Index token) const {
    return batch_.context_lengths[sequence] - (batch_.query_starts[sequence + 1] - token);
  }

  // A token's row of `qkv_` is made of parts as long as a head: queries with any gates, then any keys and values.
  float* part_of(Index token, Index part) const {
    const Index num_parts = query_stride_ * num_heads_ + 2 * spec_.writes_cache * cache_.num_kv_heads;
    return qkv_ + (token * num_parts + part) * cache_.head_dim;
  }

  void rotate_and_cache(Index token, Index kv_head) const {
    for (Index head = spec_.first_heads[kv_head]; head < spec_.first_heads[kv_head + 1]; ++head) {
      float* query = part_of(token, query_stride_ * head);
      norm_and_rotate(query, spec_.query_norm, token);
      if (spec_.query_scales)
        scale_row(query, spec_.query_scales[batch_.positions[token]], nullptr, cache_.head_dim, query);
    }
    if (!spec_.writes_cache) return;
    float* key = part_of(token, query_stride_ * num_heads_ + kv_head);
    float* value = key + cache_.num_kv_heads * cache_.head_dim;
    norm_and_rotate(key, spec_.key_norm, token);
    if (spec_.norms_values) norm_row(value, nullptr, cache_.head_dim, spec_.eps, value);
    if (spec_.cache_scales) {
      scale_row(key, 1 / key_scale(kv_head), nullptr, cache_.head_dim, key);
      scale_row(value, 1 / value_scale(kv_head), nullptr, cache_.head_dim, value);
    }
    cache_.write(batch_.slots[token], kv_head, key, value);
  }

  float key_scale(Index kv_head) const { return spec_.cache_scales ? spec_.cache_scales[2 * kv_head] : 1; }
  float value_scale(Index kv_head) const { return spec_.cache_scales ? spec_.cache_scales[2 * kv_head + 1] : 1; }

  void norm_and_rotate(float* head, const float* norm, Index token) const {
    if (norm) norm_row(head, norm, cache_.head_dim, spec_.eps, head);
    if (spec_.rotary) rotate(head, spec_.rotary + batch_.positions[token] * spec_.rotary_dim, spec_.rotary_dim, head);
  }

  std::vector<Span> plan_tiles() const {
    std::vector<Span> spans;
    for (Index sequence = 0; sequence < batch_.num_sequences; ++sequence)
      for (Index kv_head = 0; kv_head < cache_.num_kv_heads; ++kv_head)
        for (Index row = 0, rows = batch_.num_queries(sequence) * group_size(kv_head); row < rows; row += kTileRows)
          spans.push_back({sequence, kv_head, row, std::min<Index>(kTileRows, rows - row)});
    return spans;
  }

  AttentionTile tile_at(const Span& span) const {
    auto locate = [&](Index row) -> AttentionRow {
      const Index group = group_size(span.kv_head), query = (span.first_row + row) / group;
      const Index token = batch_.query_starts[span.sequence] + query;
      const Index head = spec_.first_heads[span.kv_head] + (span.first_row + row) % group;
      const Index own = index_of(span.sequence, token), end = 1 + (last_visible_ ? last_visible_[token] : own);
      const Index oldest = spec_.is_chunked ? own - own % spec_.window : std::max<Index>(0, own + 1 - spec_.window);
      const float* heads = part_of(token, query_stride_ * head);
      float* out = out_ + (token * num_heads_ + head) * cache_.head_dim;
      return {heads, out, oldest, end, spec_.has_gate ? heads + cache_.head_dim : nullptr,
              spec_.sinks ? spec_.sinks + head : nullptr};
    };
    return {cache_, span.kv_head, batch_.block_table(span.sequence), float(spec_.scale) * key_scale(span.kv_head),
            float(spec_.logit_cap), value_scale(span.kv_head), span.first_row == 0, span.rows, locate};
  }

  Index num_panels() const { return cache_.padded_dim() / (2 * kStrip); }

  void attend(const Span& span) const {
    static thread_local Scratch<float> scratch;
    AttentionTile tile = tile_at(span);
    tile.use_workspace(scratch.reserve(tile.workspace_floats()));
    tile.score(0, tile.num_blocks());
    for (Index row = 0; row < tile.num_rows(); ++row) tile.exponentiate(row);
    for (Index panel = 0; panel < num_panels(); ++panel) tile.mix_values(panel);
  }

  // The same arithmetic, for too few tiles to keep every thread busy: one stream with a long context, say.
  void attend_in_parts(Pool& pool, const std::vector<Span>& spans, Index parts) const {
    static thread_local Scratch<float> scratch;
    std::vector<AttentionTile> tiles;
    Index floats = 0, rows = 0;
    for (const Span& span : spans) {
      floats = std::max(floats, tiles.emplace_back(tile_at(span)).workspace_floats());
      rows = std::max(rows, span.rows);
    }
    float* workspace = scratch.reserve(floats * tiles.size());
    for (size_t index = 0; index < tiles.size(); ++index) tiles[index].use_workspace(workspace + index * floats);

    auto stage = [&](Index count, auto task) {
      pool.run(tiles.size() * count, [&](Index index) { task(tiles[index / count], index % count); });
    };
    stage(parts, [](AttentionTile& tile, Index part) { tile.score(part * kPartBlocks, (part + 1) * kPartBlocks); });
    stage(rows, [](AttentionTile& tile, Index row) { row < tile.num_rows() ? tile.exponentiate(row) : void(); });
    stage(num_panels(), [](AttentionTile& tile, Index panel) { tile.mix_values(panel); });
  }

  const Spec& spec_;
  const Cache& cache_;
  const Batch& batch_;
  float *qkv_, *out_;
  Index num_heads_, query_stride_;
  const int32_t* last_visible_;
};

inline void attention(Pool* pool, const Spec* spec, const Cache* cache, const Batch* batch, float* qkv, float* out) {
  Attention(*spec, *cache, *batch, qkv, out).run(*pool);
}
